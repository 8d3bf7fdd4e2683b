// The lists of all charts and all features, and what is shown for an address that names nothing.

function listView(title, explanation, kind, measureTitle, entries) {
  const items = descending(entries, (entry) => entry.nRows).map((entry) => ({ entry }));
  const most = items[0].entry.nRows;
  const measure = ({ entry }) =>
    entry.nRows ? amount(percent(entry.nRows / atlas.nRows), entry.nRows / most) : "no rows";
  return [heading(title), note(explanation), entryTable(kind, measureTitle, items, 100, measure)];
}

function chartsView() {
  const explanation =
    "Each row of activations belongs to one chart. The charts with the most rows come first.";
  return listView(counted(charts.length, "chart"), explanation, "chart", "Share of all rows", charts);
}

function featuresView() {
  if (!features.length) return missingView("feature", "");
  const explanation =
    "A row can have several active features. Those that are active most often come first. " +
    "A feature's strongest tokens are those on which its value gets largest.";
  return listView(
    counted(features.length, "feature"),
    explanation,
    "feature",
    "Rows it is active on",
    features,
  );
}

function noSuchEntry(kind, number) {
  const { length } = kind === "chart" ? charts : features;
  if (!length) return "This atlas has no features.";
  return `There is no ${kind} ${number}: the ${kind}s are numbered from 0 to ${length - 1}.`;
}

function missingView(kind, number) {
  const reason = kind === "page" ? "This address names nothing in this atlas." : noSuchEntry(kind, number);
  return [heading(`No such ${kind}`), paragraph(reason), paragraph(link("#map", "Go to the map"))];
}
