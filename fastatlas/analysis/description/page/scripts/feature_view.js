// One feature: where it is strongest, what it is usually active on, and the charts that those rows lie in.

function featureView(feature, address) {
  const title = entryHeading(feature);
  if (!feature.nRows) return [title, paragraph("This feature is active on no row of the cache.")];
  const [lowest, highest] = feature.range;
  const share = percent(feature.nRows / atlas.nRows);
  const summary = paragraph(`Active on ${counted(feature.nRows, "row")}, which is ${share} of all rows. `, [
    "On those rows its value runs ",
    html("b", {}, `from ${lowest} to ${highest}`),
    ". On all others it is 0.",
  ]);
  const sample = descending(feature.sample, ([, value]) => value);
  return [
    title,
    summary,
    matchSection(feature, address.q),
    section("Largest values", null, valueTable(feature, feature.examples, 6)),
    strongestTokens(feature),
    commonestTokens(feature),
    featureCharts(feature),
    section("Usual values", "Random rows that it is active on.", valueTable(feature, sample, sample.length)),
  ];
}

const valueBar = (feature, value) => amount(value, value / feature.range[1]);

function valueTable(feature, rows, count) {
  return table(["Value", "Row"], rows, count, ([quote, value]) => [
    valueBar(feature, value),
    quoteLine(quote),
  ]);
}

function strongestTokens(feature) {
  if (!feature.strongest.length) return null;
  const cellsOf = ({ token, quote, value }) => [tokenLink(token), valueBar(feature, value), quoteLine(quote)];
  const rows = table(["Token", "Largest value", "Where it is reached"], feature.strongest, 8, cellsOf);
  return section("Strongest tokens", "The tokens on which its value gets largest.", rows);
}

function commonestTokens(feature) {
  if (!feature.commonest.length) return null;
  const item = ([label, count]) =>
    html("span", {}, tokenLink(tokens[label]), ` ${percent(count / feature.nRows)}\u2003`);
  const explanation = "Each token's share of the rows on which this feature is active, however weakly.";
  return section(
    "Commonest tokens",
    explanation,
    html("span", { class: "tokens" }, feature.commonest.map(item)),
  );
}

function featureCharts(feature) {
  const items = feature.charts.map(({ chart, share }) => ({ entry: chart, share }));
  const list = entryTable("chart", "Share of this feature", items, 8, shareCell);
  return section("Charts", "The charts that hold most of the rows that it is active on.", list);
}
