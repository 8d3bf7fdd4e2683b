from fastatlas.checking import ParityReport, check_parity

__all__ = ["ParityReport", "check_parity"]
