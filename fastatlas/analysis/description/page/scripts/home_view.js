// The first view: what this is, the map, and the words that the other views use.

function homeView() {
  const title = heading(`An atlas of ${atlas.modelName ?? "a model's activations"}`);
  return [title, introduction(), columns(homeMap(), glossary(), "wide")];
}

function introduction() {
  const source = atlas.moduleName ? html("bdi", { class: "token" }, atlas.moduleName) : "the model's output";
  const withFeatures = features.length > 0 && [
    ", with ",
    link("#features", counted(features.length, "feature")),
  ];
  return paragraph(
    [`${counted(atlas.nRows, "row")} of activations from `, source, ", covered by "],
    [link("#charts", counted(charts.length, "chart")), ` of ${counted(atlas.chartDim, "coordinate")}`],
    [withFeatures, ". Click a chart to see what it stands for", searchAdvice()],
  );
}

function searchAdvice() {
  if (!hasTokens) return ". These rows have no tokens, so they are named by their sequence and position.";
  if (!atlas.hasTokenizer) return ". Tokens are shown as their ids: give describe a tokenizer to see text.";
  return ", or search for a word to see where it lies.";
}

function homeMap() {
  const label = hasTokens && atlas.hasTokenizer ? "its commonest tokens" : "its number";
  const nDead = charts.length - liveCharts.length;
  const caption = [
    `Each circle is a chart, sized by its rows and labelled with ${label}. `,
    "Lines join it to the two charts that it overlaps most, and pull them together. ",
    "The map has no axes. Zoom in for more detail. ",
    nDead > 0 && `Not drawn: ${counted(nDead, "chart")} with no rows.`,
  ];
  return nerveMap({ caption });
}

function glossary() {
  const terms = [
    ["Row", hasTokens ? "The model's activation vector at one token of text." : "One activation vector."],
    [
      "Chart",
      "A small autoencoder for one region. A row gives each chart a weight, and belongs to the heaviest.",
    ],
    ["Coordinate", "One of the numbers that say where in a chart a row lies."],
    ["Overlap", "How much weight two charts get from the same rows. The graph of overlaps is the nerve."],
    features.length && [
      "Feature",
      "A direction that is active on a few rows, and adds what the charts miss.",
    ],
    atlas.hasTokenizer && [
      "Token",
      `A word or a piece of one. ${SPACE_SIGN} or \\x20 is a space, ↵ or \\n a line break, ` +
        "and a code such as \\xe2 a part of a character.",
    ],
  ];
  const entries = terms
    .filter(Boolean)
    .map(([term, meaning]) => [html("dt", {}, term), html("dd", {}, meaning)]);
  return [html("h2", {}, "How to read it"), html("dl", { class: "glossary" }, entries)];
}
