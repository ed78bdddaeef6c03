// What the queue and a sweep have in common: a page of rows, and the ways to narrow them and to turn the page.

const LISTING_WAITS_MS = 5000;
const STATES = ["running", "suspended", "waiting", "held", "succeeded", "failed", "lost", "cancelled"];

// For each address of a page of rows, that of the one before it.
const pagesBefore = new Map();
// The latest rows, and the view that they were for.
let lastListed = {};

/** The service answers again as soon as a job changes. While another page or order `isComing`, the last one stays. */
function listing(parameters) {
  const load = (signal, last) => {
    const waiting = last && { cursor: last.cursor, timeout: LISTING_WAITS_MS / 1000 };
    return json(withQuery("listing", { ...parameters, ...waiting }), { signal });
  };
  const options = { load, every: 500, waitsMs: LISTING_WAITS_MS, slow: Boolean(parameters.sort) };
  const { value, failure } = feed(withQuery("listing", parameters), options), { path } = here();
  if (value || failure || path !== lastListed.path) lastListed = { path, value };
  return { value: lastListed.value, failure, isComing: !value };
}

function stateChoices(counts, chosen = "") {
  const labels = { "": "All" };
  for (const state of STATES.filter((one) => counts[one] || one === chosen)) {
    labels[state] = [el(`i.dot.${state}`, {}), `${decimal(counts[state] ?? 0)} ${state}`];
  }
  return choices("State", "state", chosen, labels);
}

/** `addressFor` is the address that shows what was typed. */
function searchBox(label, text, addressFor = (q) => changed({ q })) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = addressFor(byId("search").value.trim());
  };
  return el("form.search", { role: "search", onsubmit },
    el("input", { id: "search", type: "search", value: text, placeholder: label, "aria-label": label, autocapitalize: "off" }),
    el("button", {}, "Find"),
  );
}

function pager(page, next) {
  if (next && next !== page) pagesBefore.set(changed({ page: next }), changed({ page }));
  const link = (label, href) => href && el("a", { id: `page-${label.toLowerCase()}`, href }, label);
  const links = present([
    page && [link("First", changed({})), link("Previous", pagesBefore.get(changed({ page })))],
    link("Next", next && changed({ page: next })),
  ]);
  return links.length > 0 && el("nav.pager", { "aria-label": "More rows" }, links);
}

const rowsTable = ({ value, isComing }, columns) => el("div", { "aria-busy": isComing }, table(columns, value.rows));

const jobLink = (job, text = jobTitle(job)) => el("a", { id: `job-${job.id}`, href: `#/jobs/${job.id}` }, text);

/** A stripe for each state, as wide as its part of the jobs. Five failures among a thousand must still show. */
function progressBar(counts) {
  const states = ["succeeded", "failed", "lost", "cancelled", "running", "suspended", "held", "waiting"].filter((one) => counts[one]);
  const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
  const widths = states.map((state) => Math.max(counts[state], sum(Object.values(counts)) / 50));
  const stripes = states.map((state, at) => el(`rect.${state}`, { x: sum(widths.slice(0, at)), width: widths[at], height: 1 }));
  return el("svg.bar.stripes", { viewBox: `0 0 ${sum(widths)} 1`, preserveAspectRatio: "none", "aria-hidden": true }, stripes);
}

const timeLeft = ({ seconds_left: left, left_at_most: atMost }) =>
  left == null ? null : `${atMost ? "at most" : "about"} ${duration(left)}`;
