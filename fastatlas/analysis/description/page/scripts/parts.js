// The pieces that the views are made of.

const heading = (...children) => html("h1", { tabindex: -1 }, children);
const paragraph = (...children) => html("p", {}, children);
const note = (...children) => html("p", { class: "note" }, children);
const link = (address, ...children) => html("a", { href: address }, children);
const entryLink = (entry) => link(addressOfEntry(entry), entryName(entry));
const tokenChip = (token) => html("bdi", { class: "token" }, tokenText(token));
const tokenChips = (shown) => html("span", { class: "tokens" }, shown.map(tokenChip));

function entryHeading(entry) {
  return html("h1", { class: "title", tabindex: -1 }, entryName(entry), tokenChips(leadingTokens(entry, 5)));
}

function section(title, explanation, ...children) {
  return html("section", {}, html("h2", {}, title), explanation && note(explanation), children);
}

function columns(left, right, kind = "") {
  return html("div", { class: `columns ${kind}` }, html("div", {}, left), html("div", {}, right));
}

/** A token that leads to the search for it. */
function tokenLink(token) {
  return link(addressOf({ view: "search", q: tokenText(token) }), tokenChip(token));
}

/** A quoted row, with its token marked. A row that has no token is named by its place in the cache. */
function quoteLine(number) {
  const { before, token, after, sequence, position } = quoteAt(number);
  const place = `Sequence ${sequence}, position ${position}`;
  if (!token) return html("div", { class: "quote" }, place);
  const [, space, word] = token.match(/^( ?(?=\S)|)(.*)$/su);
  const marked = html("mark", {}, visible(word).replace(/^ +$/, asSpaceSigns));
  return html("div", { class: "quote", title: place }, visible(before), space, marked, visible(after));
}

/** A number, with a bar that is filled to `share`. */
function amount(text, share) {
  const bar = html("span", { style: `width: ${100 * share}%` });
  return html("span", { class: "amount" }, html("span", {}, text), html("span", { class: "track" }, bar));
}

const shareCell = ({ share }) => amount(percent(share), share);

/** Puts the first `count` items into `container`, and returns a button that adds more. */
function showSome(container, items, count, build) {
  let nShown = 0;
  const button = html("button", { class: "more", onclick: () => showNext(Math.max(count, 50)) });
  function showNext(nMore) {
    container.append(...items.slice(nShown, nShown + nMore).map(build));
    nShown += nMore;
    button.hidden = nShown >= items.length;
    fill(button, `Show more (${inFigures(items.length - nShown)} left)`);
  }
  showNext(count);
  return button;
}

/** `cellsOf(item)` gives a cell for each of the `titles`. At first, only `count` rows are shown. */
function table(titles, items, count, cellsOf) {
  const head = html(
    "thead",
    {},
    html(
      "tr",
      {},
      titles.map((title) => html("th", {}, title)),
    ),
  );
  const body = html("tbody", {});
  const row = (item) =>
    html(
      "tr",
      {},
      cellsOf(item).map((cell) => html("td", {}, cell)),
    );
  return [html("table", {}, head, body), showSome(body, items, count, row)];
}

/** A table of charts or features. `measure(item)` gives the middle cell, and `item.entry` the others. */
function entryTable(kind, measureTitle, items, count, measure) {
  const tokensTitle = kind === "chart" ? "Its commonest tokens" : "Its strongest tokens";
  const titles = [capitalized(kind), measureTitle, hasTokens ? tokensTitle : ""];
  const cellsOf = (item) => [entryLink(item.entry), measure(item), tokenChips(leadingTokens(item.entry, 6))];
  return html("div", { class: "entries" }, table(titles, items, count, cellsOf));
}
