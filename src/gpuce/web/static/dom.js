// Making and updating elements. A string only ever becomes a text node or an attribute's value.

const byId = (id) => document.getElementById(id);
const SVG_TAGS = new Set(["svg", "rect", "path"]);
const HANDLERS = ["onclick", "onsubmit", "onscroll"];
const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** `selector` is a tag with any classes, as in "p.dim". Attributes and children that are null or false are left out. */
function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** Changes only what differs, so that a refresh disturbs no focus, selection, typing or scrolling. */
function update(parent, children) {
  const unused = [...parent.childNodes];
  const nodes = children.map((fresh) => {
    const place = unused.findIndex((node) => node.nodeName === fresh.nodeName && node.id === fresh.id);
    return place < 0 ? fresh : makeLike(unused.splice(place, 1)[0], fresh);
  });
  for (const node of unused) node.remove();
  nodes.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

function makeLike(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return node;
  }
  if (node.defaultValue !== fresh.defaultValue) node.value = fresh.defaultValue;
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  for (const name of HANDLERS) node[name] = fresh[name];
  update(node, [...fresh.childNodes]);
  return node;
}

const badge = (state, text = state) => el(`span.badge.${state}`, {}, text);
/** The state of a job whose target does not answer is only the last that was heard. */
const jobBadge = ({ state, stale }) => badge(state, stale ? `${state} (stale)` : state);
const heading = (...children) => el("div.heading", {}, children);
const notes = (...texts) => present(texts).map((text) => el("p.note", {}, text));

/** A note, with smaller points under it. */
const detailedNote = (text, points = []) =>
  (text || points.length > 0) && el("div.note", {}, text, el("ul.dim", {}, points.map((point) => el("li", {}, point))));

/** `top` is its title, or that and what goes beside it. */
function panel(id, top, ...children) {
  const [title, ...beside] = [top].flat();
  return el("section.panel", { id }, heading(el("h2", {}, title), beside), children);
}

/** A button that does `work` once at a time, and shows why if that fails. */
const button = (id, label, work, kind = "plain") =>
  el(`button.${kind}`, { id, type: "button", onclick: ({ currentTarget }) => act(currentTarget, work) }, label);

function bar(fraction) {
  const filled = el("rect", { width: `${100 * (fraction || 0)}%`, height: "100%" });
  return el("svg.bar", { "aria-hidden": true }, filled);
}

/** Terms and their values. Those with no value are left out. */
function terms(kind, values) {
  const known = Object.entries(values).filter(([, value]) => value);
  const pairs = known.map(([term, value]) => el("div", {}, el("dt", {}, term), el("dd", {}, value)));
  return pairs.length > 0 && el(`dl.${kind}`, {}, pairs);
}

/** A column has a `title` and a function from a row to its `cell`. It may have a class, and a `head` in place of the title. */
function table(columns, rows) {
  const heads = columns.map(({ title, kind, head, order }) =>
    el("th", { class: kind, scope: "col", "aria-sort": order }, head ?? title),
  );
  const cells = (row) => columns.map(({ title, kind, cell }) => el("td", { class: kind, "data-label": title }, cell(row)));
  const body = el("tbody", {}, rows.map((row) => el("tr", {}, cells(row))));
  return el("div.table", {}, el("table", {}, el("thead", {}, el("tr", {}, heads)), body));
}

/** A list becomes a repeated parameter, and what is null, false or empty is left out. */
function withQuery(path, parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) => present([values]).map((value) => [name, value]));
  const query = new URLSearchParams(pairs.filter(([, value]) => value !== "")).toString();
  return query ? `${path}?${query}` : path;
}

/** The view that the address names, and its parameters. */
function here() {
  const [path, query] = (location.hash.slice(1) || "/").split("?");
  return { path, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** This view's address with some parameters changed, from its first page. */
function changed(parameters) {
  const { path, query } = here();
  return withQuery(`#${path}`, { ...query, page: null, ...parameters });
}

/** Links that each set one parameter of the address. `options` maps its values to their labels. */
function choices(label, name, chosen, options) {
  const links = Object.entries(options).map(([value, text]) =>
    el("a", { id: `${name}-${value}`, href: changed({ [name]: value }), "aria-current": value === chosen }, text),
  );
  return el("div.choices", { role: "group", "aria-label": label }, links);
}
