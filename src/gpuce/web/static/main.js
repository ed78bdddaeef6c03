// Signing in, choosing the view, and keeping it fresh.

const REFRESH_MS = { live: 2000, usage: 60000 };

let me = null;
// Counts refreshes, so that a slow reply for an earlier one is dropped.
let turn = 0;
let timer;
// A refresh that works clears the complaint of an earlier refresh, but not that of something the user did.
let complaintLasts = false;

function complain(message, lasts = false) {
  if (byId("problem").textContent !== message) byId("problem").textContent = message;
  complaintLasts = lasts;
}

function fail(failure, lasts) {
  if (failure.status === 401 || (failure.status === 403 && !me)) signOut();
  complain(failure.message, lasts);
}

function signOut() {
  sessionStorage.removeItem(TOKEN);
  me = null;
  byId("submit").reset();
  navigate();
}

async function identify() {
  me = await json("me");
  byId("user").textContent = me.user;
  const options = me.targets.map((name) => new Option(name, name, name === me.default_target, name === me.default_target));
  byId("submit").elements.on.replaceChildren(...options);
}

function showFrame(path) {
  const signedIn = sessionStorage.getItem(TOKEN) !== null;
  byId("sign-in").hidden = signedIn;
  byId("submit").hidden = !me || path !== "/submit";
  for (const part of document.querySelectorAll("[data-signed-in]")) part.hidden = !signedIn;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${path}` ? "page" : null;
  if (!signedIn) byId("token").focus();
  return signedIn;
}

function contentOf(path, query) {
  const job = path.match(/^\/jobs\/(\d+)$/);
  if (job) return jobView(job[1], me);
  if (path === "/usage") return usageView(query);
  return path === "/submit" ? [] : overview(query, me);
}

function show(content) {
  const logs = () => [...document.querySelectorAll(".log")];
  const scrolledBack = logs().filter((log) => log.scrollHeight - log.scrollTop > log.clientHeight + 8);
  const focused = document.activeElement;
  update(byId("view"), present(content));
  if (!focused.isConnected) (byId(focused.id) ?? byId("main")).focus({ preventScroll: true });
  for (const log of logs()) if (!scrolledBack.includes(log)) log.scrollTop = log.scrollHeight;
  document.title = `${document.querySelector("main > :not([hidden]) h1").textContent} · gpuce`;
}

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  const [path, search] = (location.hash.slice(1) || "/").split("?");
  if (!showFrame(path)) return show([]);
  try {
    if (!me) await identify();
    const content = await contentOf(path, Object.fromEntries(new URLSearchParams(search)));
    if (mine !== turn) return;
    showFrame(path);
    show(content);
    if (!complaintLasts) complain("");
  } catch (failure) {
    if (mine === turn) fail(failure, false);
  }
  if (mine === turn && !document.hidden) timer = setTimeout(refresh, path === "/usage" ? REFRESH_MS.usage : REFRESH_MS.live);
}

/** Leaves nothing of the last page. */
function navigate() {
  complain("");
  byId("confirm").close();
  byId("view").replaceChildren();
  byId("main").focus({ preventScroll: true });
  refresh();
}

/** Does what a button stands for, once at a time, and shows why if it fails. */
async function act(button, work) {
  complain("");
  button.disabled = true;
  await work().catch((failure) => fail(failure, true));
  button.disabled = false;
}

addEventListener("hashchange", ({ oldURL, newURL }) => (oldURL.split("?")[0] === newURL.split("?")[0] ? refresh() : navigate()));
document.addEventListener("visibilitychange", () => document.hidden || !me || refresh());
byId("sign-out").addEventListener("click", signOut);

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  event.target.reset();
  if (!/^[!-~]+$/.test(token)) return complain("That is not a token. Paste it whole, with nothing else.");
  sessionStorage.setItem(TOKEN, token);
  navigate();
});

byId("submit").addEventListener("input", () => (submissionKey = null));
byId("submit").addEventListener("submit", (event) => {
  event.preventDefault();
  act(event.target.querySelector("button"), async () => (location.hash = `/jobs/${await submitJob(event.target)}`));
});

byId("view").addEventListener("click", ({ target }) => {
  const { cancel, job, download: name } = target.dataset;
  if (name) act(target, () => download(job, name));
  if (cancel) {
    byId("question").textContent = `Cancel job ${cancel}?`;
    byId("really").value = cancel;
    byId("confirm").showModal();
  }
});
byId("keep").addEventListener("click", () => byId("confirm").close());
byId("really").addEventListener("click", ({ target }) => {
  byId("confirm").close();
  act(target, () => request(`jobs/${target.value}/controls/cancel`, { method: "POST" }).then(refresh));
});

refresh();
