"""Device code and launchers behind `fastatlas.ops`. Private: only `fastatlas` has a stable interface."""
