// What a search finds. `search_view.js` shows it.

/** The chart or feature that "chart 27", "feature-3" or "27" names. Its `entry` is missing if there is none. */
function namedBy(query) {
  const match = query.trim().match(/^(?:(chart|feature)[\s#-]*)?(\d+)$/i);
  if (!match) return null;
  const kind = (match[1] ?? "chart").toLowerCase();
  const entry = (kind === "chart" ? charts : features)[Number(match[2])];
  return { kind, number: match[2], entry, saysKind: Boolean(match[1]) };
}

/**
 * The tokens that the query stands for, in either case, and the `longer` ones that contain it.
 * "the" stands for the token with or without a space before it, and "·the" only for the one with.
 */
function tokensMatching(query) {
  // A line break is written in two ways: as \n in a token of only whitespace, and as its sign elsewhere.
  const comparable = (text) => text.toLowerCase().replaceAll(CONTROL_SIGNS["\n"], "\\n");
  const wanted = comparable(query.trim());
  const [whole, longer] = [[], []];
  for (const token of wanted ? tokens : []) {
    token.searchText ??= comparable(tokenText(token));
    if (token.searchText === wanted || token.searchText === SPACE_SIGN + wanted) whole.push(token);
    else if (token.searchText.includes(wanted)) longer.push(token);
  }
  const byRows = (token) => token.nRows;
  return { whole: descending(whole, byRows), longer: descending(longer, byRows) };
}

/**
 * All that the query finds. The `wanted` tokens are those that it stands for or, if there are none,
 * those that contain it. Only if no chart holds any of them is the examples' text searched.
 */
function find(query) {
  const { whole, longer } = tokensMatching(query);
  const wanted = whole.length ? whole : longer;
  const byToken = chartsHolding(wanted);
  const byText = byToken.length || !query.trim() ? [] : chartsQuoting(query);
  return { whole, longer, wanted, byToken, byText, byFeature: featuresStrongOn(wanted) };
}

/** The charts that hold any of the `wanted` tokens, those with most of their rows first. */
function chartsHolding(wanted) {
  const nWantedRows = sum(wanted.map((token) => token.nRows));
  const pairsOf = new Map();
  for (const pair of wanted.flatMap((token) => token.pairs)) {
    if (!pairsOf.has(pair.chart)) pairsOf.set(pair.chart, []);
    pairsOf.get(pair.chart).push(pair);
  }
  const results = [...pairsOf].map(([chart, pairs]) => ({
    entry: chart,
    pairs: descending(pairs, (pair) => pair.nRows),
    nRows: sum(pairs.map((pair) => pair.nRows)),
    nWantedRows,
  }));
  return descending(results, (result) => result.nRows);
}

/** The features that have any of the `wanted` tokens among their strongest, the largest value first. */
function featuresStrongOn(wanted) {
  const isWanted = new Set(wanted);
  const results = features.flatMap((feature) => {
    const found = feature.strongest.find(({ token }) => isWanted.has(token));
    return found ? [{ entry: feature, ...found }] : [];
  });
  return descending(results, (result) => result.value);
}

/** For text of several tokens: the charts with examples whose own token is a part of it, most of them first. */
function chartsQuoting(query) {
  const wanted = singleSpaced(withoutSigns(query.trim())).toLowerCase();
  function matches(number) {
    const { before, token, after } = quoteAt(number);
    // Less than the whole query fits on either side, so a match must reach into the token.
    const reach = wanted.length - 1;
    const [left, right] = [singleSpaced(before), singleSpaced(after)];
    const near = left.slice(Math.max(left.length - reach, 0)) + token + right.slice(0, reach);
    return singleSpaced(near).toLowerCase().includes(wanted);
  }
  const results = liveCharts.map((chart) => {
    const quotes = [...chart.pairs.flatMap((pair) => pair.quotes), ...chart.sampleQuotes];
    return { entry: chart, quotes: [...new Set(quotes.filter(matches))] };
  });
  return descending(
    results.filter((result) => result.quotes.length),
    (result) => result.quotes.length,
  );
}
