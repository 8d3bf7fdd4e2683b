// The results of a search, each with the reason why it matched.

const N_RESULTS = 5; // of each kind, at first
const N_RESULT_QUOTES = 3;

function searchView(query) {
  const named = namedBy(query);
  const title = heading(`Search for “${visible(query.trim())}”`);
  if (named?.saysKind) return [title, namedResult(named)];

  const { whole, longer, wanted, byToken, byText, byFeature } = find(query);
  const textSearched = "It is not among the tokens that this page counts, so the examples' text was searched.";
  const results = [
    named?.entry && namedResult(named),
    resultSection("Charts that hold it", tokensSearched(whole, wanted), byToken, tokenMatch),
    resultSection("Charts that hold a part of it", textSearched, byText, textMatch),
    resultSection("Features that are strong on it", null, byFeature, featureMatch),
  ].filter(Boolean);
  if (!results.length)
    return [title, paragraph(named ? noSuchEntry(named.kind, named.number) : nothingFound())];

  const highlighted = [named?.entry, ...[...byToken, ...byText].map((result) => result.entry)];
  const caption = "The charts that matched, on the map.";
  const map = nerveMap({ highlighted: highlighted.filter((chart) => chart?.nRows), caption });
  return [title, columns(results, [map, longerTokens(longer)])];
}

function nothingFound() {
  if (!hasTokens) return "These rows have no tokens. Search for a chart by its number, as in “chart 0”.";
  return "Nothing matches: no token that this page counts contains it, and no example quotes it.";
}

function tokensSearched(whole, wanted) {
  const nRows = counted(sum(wanted.map((token) => token.nRows)), "row");
  if (whole.length) return [tokenChips(whole), ` ${whole.length > 1 ? "have" : "has"} ${nRows} in all.`];
  return `No token is exactly this. It is a part of ${counted(wanted.length, "token")}, with ${nRows} in all.`;
}

function longerTokens(longer) {
  const links = html("span", { class: "tokens" }, longer.slice(0, 24).map(tokenLink));
  return longer.length > 0 && section("Tokens that contain it", null, links);
}

function resultSection(title, explanation, results, reasonFor) {
  if (!results.length) return null;
  const list = html("div", {});
  const more = showSome(list, results, N_RESULTS, (result) => resultCard(result.entry, reasonFor(result)));
  return section(title, explanation, list, more);
}

function resultCard(entry, reason) {
  const title = html("h3", { class: "title" }, entryLink(entry), tokenChips(leadingTokens(entry, 4)));
  return html("article", { class: "result" }, title, reason);
}

function namedResult({ kind, number, entry }) {
  if (!entry) return paragraph(`No such ${kind}. ${noSuchEntry(kind, number)}`);
  return resultCard(
    entry,
    paragraph(`This is the ${kind} with that number. It has ${counted(entry.nRows, "row")}.`),
  );
}

function tokenMatch({ entry, pairs, nRows, nWantedRows }) {
  // Each token's first example comes before any token's second.
  const quotes = [0, 1, 2].flatMap((rank) => pairs.flatMap((pair) => pair.quotes.slice(rank, rank + 1)));
  const reason = paragraph(
    ["Holds ", html("b", {}, percent(nRows / nWantedRows)), ` of the matching rows (${inFigures(nRows)} of `],
    `${inFigures(nWantedRows)}). They make up ${percent(nRows / entry.nRows)} of this chart.`,
  );
  return [reason, quotes.slice(0, N_RESULT_QUOTES).map(quoteLine)];
}

function textMatch({ quotes }) {
  const reason = paragraph(`Holds a part of it in ${counted(quotes.length, "example")}.`);
  return [reason, quotes.slice(0, N_RESULT_QUOTES).map(quoteLine)];
}

function featureMatch({ entry, token, quote, value }) {
  const reason = [
    "Reaches ",
    html("b", {}, value),
    " on ",
    tokenChip(token),
    `. Its largest value is ${entry.range[1]}.`,
  ];
  return [paragraph(reason), quoteLine(quote)];
}

/** For the view of a chart or a feature: why it matches the search, if there is one and it does. */
function matchSection(entry, query) {
  const { byToken, byText, byFeature } = find(query);
  const reasons = (results, reasonFor) => results.filter((result) => result.entry === entry).map(reasonFor);
  const [reason] = [
    ...reasons(byToken, tokenMatch),
    ...reasons(byText, textMatch),
    ...reasons(byFeature, featureMatch),
  ];
  if (!reason) return null;
  const title = `“${visible(query.trim())}” in this ${entry.kind}`;
  const back = link(addressOf({ view: "search", q: query }), "All results of this search");
  return section(title, null, reason, note(back));
}
