// The address holds all that a view shows, as in `#chart-27?q=class&x=0&y=3`. So Back and copied links work.

/** The `view` that the address names, with its `q` (the search), and its `x` and `y` (the plot's axes). */
function readAddress() {
  const [view, ...rest] = location.hash.slice(1).split("?");
  return { q: "", ...Object.fromEntries(new URLSearchParams(rest.join("?"))), view: view || "map" };
}

function addressOf({ view, ...settings }) {
  const given = Object.entries(settings).filter(([, value]) => value);
  return given.length ? `#${view}?${new URLSearchParams(given)}` : `#${view}`;
}

/** A link to a chart or a feature keeps the search, so that its view can say why it matched. */
function addressOfEntry(entry) {
  return addressOf({ view: `${entry.kind}-${entry.index}`, q: readAddress().q });
}

/** Changes the address without adding a step for Back. */
function amendAddress(changes) {
  history.replaceState(history.state, "", addressOf({ ...readAddress(), ...changes }));
}
