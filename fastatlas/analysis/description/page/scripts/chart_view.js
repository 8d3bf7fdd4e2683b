// One chart: its tokens, its coordinates, its overlaps and its features.

function chartView(chart, address) {
  const title = entryHeading(chart);
  if (!chart.nRows) {
    return [title, paragraph("This chart has no rows: every row gives more weight to another chart.")];
  }
  const share = percent(chart.nRows / atlas.nRows);
  return [
    title,
    paragraph(`${counted(chart.nRows, "row")} in this chart, which is ${share} of all rows.`),
    matchSection(chart, address.q),
    chart.pairs.length ? chartTokens(chart) : chartExamples(chart),
    coordinatesSection(chart, address),
    chartOverlaps(chart),
    chartFeatures(chart),
  ];
}

function chartTokens(chart) {
  const cellsOf = ({ token, nRows, quotes }) => [
    tokenLink(token),
    shareCell({ share: nRows / chart.nRows }),
    quotes.map(quoteLine),
  ];
  const titles = ["Token", "Share of this chart", "Examples, drawn at random"];
  const explanation = "The commonest come first. Click one to see which other charts hold it.";
  return section("Tokens", explanation, table(titles, chart.pairs, 6, cellsOf));
}

function chartExamples(chart) {
  const cellsOf = ([quote, error]) => [error, quoteLine(quote)];
  const rows = table(["Reconstruction error", "Row"], chart.examples, 6, cellsOf);
  return section("Examples", "The rows that this chart reconstructs best.", rows);
}

function chartOverlaps(chart) {
  if (!chart.neighbours.length)
    return section("Overlaps", "This chart overlaps no other by more than 0.001.");
  const items = chart.neighbours.map(({ chart: entry, overlap }) => ({ entry, overlap }));
  const list = entryTable("chart", "Overlap", items, 8, ({ overlap }) =>
    amount(rounded(overlap, 2), overlap),
  );
  const highlighted = [chart, ...items.map(({ entry }) => entry).filter((entry) => entry.nRows)];
  const map = nerveMap({
    highlighted,
    chosen: chart,
    caption: "This chart and those that it overlaps, on the map.",
  });
  const explanation =
    "Rows between two charts give weight to both. An overlap of 0 means that no row does, " +
    "and 1 that the smaller chart lies wholly inside the other.";
  return section("Overlaps", explanation, columns(list, map));
}

function chartFeatures(chart) {
  if (!chart.features.length) return null;
  const items = chart.features.map(([feature, share]) => ({ entry: features[feature], share }));
  const explanation = "The features that are active most often in this chart.";
  return section("Features", explanation, entryTable("feature", "Share of this chart", items, 6, shareCell));
}
