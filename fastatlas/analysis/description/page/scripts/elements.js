// Building elements. A child that is a string becomes a text node, so no text is ever read as markup.
"use strict";

const SVG = "http://www.w3.org/2000/svg";

/** Children may be nested in arrays. Those that are null, undefined or false are left out. */
function fill(node, ...children) {
  const isShown = (child) => child !== null && child !== undefined && child !== false;
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity).filter(isShown)) fragment.append(child);
  node.replaceChildren(fragment);
  return node;
}

function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null) node.setAttribute(name, value);
  }
  return node;
}

function html(tag, attributes, ...children) {
  return fill(withAttributes(document.createElement(tag), attributes), children);
}

function svg(tag, attributes, ...children) {
  return fill(withAttributes(document.createElementNS(SVG, tag), attributes), children);
}
