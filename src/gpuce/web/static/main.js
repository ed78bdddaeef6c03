// Choosing the view, drawing it, and going back to where the reader was.

const VIEWS = [
  [/^\/$/, overview],
  [/^\/usage$/, usageView],
  [/^\/jobs\/(\d{1,18})$/, jobView],
  [/^\/sweeps\/(\d{1,18})$/, sweepView],
];

// For each entry of the browser's history, how far it was scrolled and what had the focus.
const places = new Map();
let visit = {};
let isDue = false;

function render() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    draw();
  });
}

function draw() {
  const { path, query } = here(), focused = document.activeElement;
  const content = withFeeds(() => {
    if (hasToken()) identify();
    return me ? viewOf(path, query) : [];
  });
  drawFrame(path);
  followingLogs(() => update(byId("view"), present([content])));
  if (!focused.isConnected) (byId(focused.id) ?? byId("main")).focus({ preventScroll: true });
  document.title = present([document.querySelector("main > :not([hidden]) h1")?.textContent, "gpuce"]).join(" · ");
}

function viewOf(path, query) {
  const message = (title, ...text) => el("section.panel.narrow", {}, el("h1", {}, title), el("p", {}, text));
  const lacking = (scope) => [`That needs a token with the scope compute.${scope}, as from `, el("code", {}, "gpuce token create"), "."];
  if (path === "/submit") return may("create") ? [] : message("This token may not submit jobs", lacking("create"));
  if (!may("read")) {
    return message("This token may not read jobs", lacking("read"), may("create") && [" It can ", el("a", { href: "#/submit" }, "submit a job"), "."]);
  }
  const [pattern, view] = VIEWS.find(([pattern]) => pattern.test(path)) ?? [];
  return view ? view(...path.match(pattern).slice(1), query) : message("There is no such page", el("a", { href: "#/" }, "Go to the overview."));
}

function drawFrame(path) {
  const wasAsking = !byId("sign-in").hidden;
  byId("sign-in").hidden = hasToken();
  if (!hasToken() && !wasAsking) byId("token").focus();
  byId("account").hidden = !hasToken();
  byId("submit").hidden = !(me && path === "/submit" && may("create"));
  byId("pretend").hidden = !me?.pretend;
  for (const link of byId("pages").children) {
    link.hidden = !(me && may(link.dataset.scope));
    link.ariaCurrent = link.hash === `#${path}` ? "page" : null;
  }
  setText("user", me?.user ?? "");
  byId("user").title = me ? allowance() : "";
  setText("allowance", me && !Object.keys(DEEDS).every(may) ? allowance() : "");
  drawSilence(hasToken() ? silentFeeds() : []);
}

function drawSilence(silent) {
  const since = moment(silent[0]?.answeredAt);
  const cause = silent.find(({ failure }) => failure?.status)?.failure.message;
  const text = `The service has given no answer since ${since}, so this page may be out of date.${cause ? `\n${cause}` : ""}`;
  setText("silence", silent.length ? text : "");
  byId("view").classList.toggle("stale", silent.length > 0);
}

/** Shows what the address now names. Another view starts at its top, and Back returns to the very place. */
function arrive() {
  const before = visit, { path, query } = here();
  places.set(before.key, { top: scrollY, focus: document.activeElement.id });
  if (!history.state) history.replaceState({ key: Math.random() }, "");
  visit = { key: history.state.key, path, page: query.page };
  const place = places.get(visit.key);
  byId("dialog").close();
  clearMessages();
  if (path !== before.path) {
    byId("view").replaceChildren();
    byId("main").focus({ preventScroll: true });
  }
  draw();
  if (place) {
    byId(place.focus)?.focus({ preventScroll: true });
    scrollTo(0, place.top);
  } else if (path !== before.path) scrollTo(0, 0);
  else if (query.page !== before.page && byId("rows")?.getBoundingClientRect().top < 0) byId("rows").scrollIntoView();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", arrive);
addEventListener("pagehide", () => sending && discardUpload(sending.upload));
document.addEventListener("visibilitychange", render);
byId("sign-out").addEventListener("click", signOut);
byId("dismiss").addEventListener("click", () => {
  clearMessages();
  byId("main").focus({ preventScroll: true });
});

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  event.target.reset();
  signIn(token);
});

byId("inputs").addEventListener("change", ({ target }) => attach([...target.files]));
byId("stop").addEventListener("click", () => sending?.stop.abort());
byId("submit").addEventListener("input", () => (submissionKey = null));
byId("submit").addEventListener("submit", (event) => {
  event.preventDefault();
  act(byId("send"), submitJob);
});

arrive();
