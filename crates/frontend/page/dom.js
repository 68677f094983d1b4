// Elements are made from text, never from markup, so no name or id can become a tag.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} classes
 * @param {Child[]} children
 */
export function el(tag, classes = "", ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/** @param {string} tag @param {Record<string, string | number>} attributes */
export function svg(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  element.textContent = text;
  return element;
}

/** Text that is cut to its column, and whole in its tooltip. @param {string} text */
export function clipped(text, classes = "", title = text) {
  return Object.assign(el("span", `clip ${classes}`, text), { title });
}

/** A part of a bar. @param {number} share */
export function segment(share, classes = "") {
  const part = el("i", classes);
  part.style.width = `${100 * Math.min(1, Math.max(0, share || 0))}%`;
  return part;
}

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}

/** @param {string} id */
export function inputById(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/** Shows a message, or hides its element if there is none. @param {string} id @param {Child[]} message */
export function say(id, ...message) {
  fill(byId(id), ...message);
  byId(id).hidden = !byId(id).hasChildNodes();
}

/** Tells whether a value differs from the last, so that a redraw need not disturb a selection. */
export function changeDetector() {
  let last = "";
  return (/** @type {unknown} */ value) => {
    const before = last;
    last = JSON.stringify(value);
    return last !== before;
  };
}
