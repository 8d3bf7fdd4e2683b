// Shows the view that the address names, and ties the search box and the keys to the address.

const viewElement = document.getElementById("view");
const searchBox = document.getElementById("search");
const atlasName = atlas.modelName ?? "Atlas";

function viewOf(address) {
  if (address.view === "map") return homeView();
  if (address.view === "charts") return chartsView();
  if (address.view === "features") return featuresView();
  if (address.view === "search") return address.q.trim() ? searchView(address.q) : homeView();
  const named = namedBy(address.view);
  if (!named) return missingView("page");
  if (!named.entry) return missingView(named.kind, named.number);
  return named.kind === "chart" ? chartView(named.entry, address) : featureView(named.entry, address);
}

function viewLinks(current) {
  const views = features.length ? ["map", "charts", "features"] : ["map", "charts"];
  return views.map((view) => {
    return html(
      "a",
      { href: `#${view}`, "aria-current": view === current ? "page" : null },
      capitalized(view),
    );
  });
}

function show() {
  const address = readAddress();
  if (searchBox.value !== address.q) searchBox.value = address.q;
  fill(document.getElementById("views"), viewLinks(address.view));
  fill(viewElement, viewOf(address));
  document.title = `${viewElement.querySelector("h1").firstChild.textContent} | ${atlasName}`;
  window.scrollTo(0, history.state?.scrolled ?? 0);
}

/** So that Back, Forward and a reload return to the same place in a view. */
function rememberScroll() {
  history.replaceState({ scrolled: window.scrollY }, "");
}

/** A search is one step for Back, however many letters are typed. */
function search() {
  const address = addressOf({ view: "search", q: searchBox.value });
  if (readAddress().view === "search") {
    history.replaceState(null, "", address);
  } else {
    rememberScroll();
    history.pushState(null, "", address);
  }
  show();
}

/** Enter opens the first result. The up and down arrows step through all of them. */
function moveAmongResults(event) {
  if (event.isComposing) return;
  if (event.key === "Enter" && event.target === searchBox) {
    search();
    viewElement.querySelector(".result h3 a")?.click();
    return;
  }
  const stops = [searchBox, ...viewElement.querySelectorAll(".result h3 a")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const next = step && stops.includes(event.target) && stops[stops.indexOf(event.target) + step];
  if (!next) return;
  event.preventDefault();
  next.focus();
}

function focusSearch(event) {
  if (event.key !== "/" || event.target === searchBox || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  searchBox.focus();
  searchBox.select();
}

history.scrollRestoration = "manual";
fill(document.getElementById("atlas-name"), atlasName);
searchBox.placeholder = `Search for ${hasTokens ? "a token, or " : ""}“chart 0” (press /)`;
searchBox.addEventListener("input", search);
document.addEventListener("keydown", focusSearch);
document.addEventListener("keydown", moveAmongResults);
document.addEventListener("click", (event) => event.target.closest("a") && rememberScroll());
document.addEventListener("scrollend", rememberScroll); // not in every browser, and late for a quick click
window.addEventListener("hashchange", () => {
  show();
  viewElement.querySelector("h1").focus({ preventScroll: true });
});
show();
