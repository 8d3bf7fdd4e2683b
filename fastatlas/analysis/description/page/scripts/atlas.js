// The data that `contents.py` wrote, with its numbers turned into objects that refer to each other.

const atlas = JSON.parse(document.getElementById("data").textContent);

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const descending = (items, score) => [...items].sort((a, b) => score(b) - score(a));

/** One row's token amid its text. */
function quoteAt(number) {
  const [before, token, after, sequence, position] = atlas.quotes[number];
  return { before, token, after, sequence, position };
}

/** A token has `pairs`, one for each chart that is known to hold it. */
const tokens = atlas.labels.map((label) => ({ label, nRows: 0, pairs: [] }));

const charts = atlas.charts.map((chart, index) => ({ ...chart, kind: "chart", index, pairs: [] }));
for (const chart of charts) {
  chart.neighbours = chart.neighbours.map(([other, overlap]) => ({ chart: charts[other], overlap }));
}

const features = atlas.features.map((feature, index) => ({
  ...feature,
  kind: "feature",
  index,
  strongest: feature.strongest.map(([label, quote, value]) => ({ token: tokens[label], quote, value })),
  charts: feature.charts.map(([chart, share]) => ({ chart: charts[chart], share })),
}));

// A pair stands for the rows that have one token and one main chart. The commonest come first.
for (const [label, chart, nRows, nTokenRows, quotes] of atlas.pairs) {
  const pair = { token: tokens[label], chart: charts[chart], nRows, quotes };
  pair.token.nRows = nTokenRows;
  pair.token.pairs.push(pair);
  pair.chart.pairs.push(pair);
}

const liveCharts = descending(
  charts.filter((chart) => chart.nRows),
  (chart) => chart.nRows,
);
const hasTokens = atlas.pairs.length > 0;

/** The tokens that a chart or a feature is known by: a chart's commonest, and a feature's strongest. */
function leadingTokens(entry, count) {
  const found = entry.kind === "chart" ? entry.pairs : entry.strongest;
  return found.slice(0, count).map(({ token }) => token);
}

/** What a chart's sample can be plotted along. Each axis has a `values` entry for each sampled row. */
function axesOf(chart) {
  return chart.axes.map(([low, high, levels], number) => {
    const values = [...atob(levels)].map((level) => low + ((high - low) * level.charCodeAt(0)) / 255);
    return { ...axisNames(number), low, high, values };
  });
}

/** `key` stands for the axis in the address. */
function axisNames(number) {
  if (number < atlas.chartDim) return { key: `${number}`, name: `Coordinate ${number}` };
  if (number === atlas.chartDim) return { key: "error", name: "Reconstruction error" };
  const contrast = number - atlas.chartDim - 1;
  return { key: `contrast${contrast}`, name: `Token contrast ${contrast}` };
}
