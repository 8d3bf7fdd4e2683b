// How tokens and numbers are written.

const SPACE_SIGN = "·";
const CONTROL_SIGNS = { "\n": "↵", "\r": "␍", "\t": "⇥" };

const asSpaceSigns = (spaces) => SPACE_SIGN.repeat(spaces.length);

function spelledOut(character) {
  const code = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return CONTROL_SIGNS[character] ?? `‹${code}›`;
}

/** Characters that would break a line, vanish, or reverse the text around them are spelled out. */
function visible(text) {
  return text.replace(/[\p{Cc}\p{Cs}\u2028-\u202e\u2066-\u2069]/gu, spelledOut);
}

/** Turns the signs in a search back into the characters that they stand for. */
function withoutSigns(text) {
  const signs = Object.entries({ ...CONTROL_SIGNS, " ": SPACE_SIGN });
  return signs.reduce((plain, [character, sign]) => plain.replaceAll(sign, character), text);
}

/** A browser shows a run of spaces as one. */
const singleSpaced = (text) => text.replace(/ {2,}/g, " ");

/** A token as it is written when it stands alone, where its outer spaces would not be seen. */
function tokenText(token) {
  const label = atlas.hasTokenizer ? token.label : token.label.trim();
  const text = visible(label).replace(/\p{Cf}/gu, spelledOut);
  return text.replace(/^ +| +$/g, asSpaceSigns);
}

function shortened(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}

const inFigures = (number) => number.toLocaleString("en");
const rounded = (number, nDigits = 3) => `${Number(number.toPrecision(nDigits))}`;
const percent = (share) => `${rounded(100 * share, share > 0.99 ? 3 : 2)}%`;
const counted = (number, noun) => `${inFigures(number)} ${noun}${number === 1 ? "" : "s"}`;
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
const entryName = (entry) => `${capitalized(entry.kind)} ${entry.index}`;
