// Elements are built here and nowhere else. A child that is not a node becomes text.

const handlers = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown"];

function fill(element, classes, children) {
  const first = children[0];
  const attributes = first?.constructor === Object ? children.shift() : {};
  element.append(...nodes(children));
  for (const [name, value] of Object.entries(attributes)) {
    if (handlers.includes(name)) element[name] = value;
    else if (name === "class") classes.push(value);
    else if (name === "value" && element.matches("input, select")) element.value = element.dataset.value = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.some(Boolean)) element.setAttribute("class", classes.filter(Boolean).join(" "));
  return element;
}

const nodes = (children) =>
  children.flat(Infinity).filter((c) => c != null && c !== false && c !== "").map((c) => (c instanceof Node ? c : document.createTextNode(c)));

// h("a.quiet", {href}, "text", child) makes an HTML element, and svg one of a drawing.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

// show makes a parent's children like new ones. It keeps the nodes that it can, so that a refresh
// disturbs no focus, selection, scrolling or half-typed text.
export function show(parent, ...children) {
  const had = [...parent.childNodes];
  const wanted = nodes(children);
  wanted.forEach((node, i) => (had[i] ? update(had[i], node) : parent.append(node)));
  had.slice(wanted.length).forEach((node) => node.remove());
}

function update(old, node) {
  if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) return old.replaceWith(node);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  const revalued = old.dataset.value !== node.dataset.value && old !== document.activeElement;
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of handlers) old[name] = node[name];
  show(old, [...node.childNodes]);
  if (revalued) old.value = node.dataset.value ?? "";
}
