// Who is signed in, what their token allows, and telling them what has happened.

const DEEDS = { read: "read", create: "submit", modify: "change", cancel: "cancel" };

// The answer of /me, with the difference between the site's clock and ours.
let me = null;
// Whose text is in the form for a new job.
let lastCaller = null;
const acting = new WeakSet();

const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
const may = (scope) => me.scopes.includes(`compute.${scope}`);
const isOpenToMe = ({ user }) => me.admin || user === me.user;
const siteTime = () => Date.now() + me.aheadMs;

/** It is asked all the time, so every view learns that the service is silent, or that the token has expired. */
function identify() {
  const load = async (signal) => {
    const answer = await json("me", { signal });
    return { ...answer, aheadMs: Date.parse(answer.now) - Date.now() };
  };
  const { value, failure } = feed("me", { load, every: 2 * LIVE_MS });
  if (failure?.status === 403) lockOut(failure.message);
  const isNew = value && !me;
  me = value ?? null;
  if (!isNew) return;
  const caller = JSON.stringify([me.user, me.subject]);
  if (caller !== lastCaller) resetForm();
  lastCaller = caller;
}

/** Such as "This token may read jobs. It may not submit, change or cancel them." */
function allowance() {
  const deeds = (allowed) => Object.keys(DEEDS).filter((scope) => may(scope) === allowed).map((scope) => DEEDS[scope]);
  const [allowed, denied] = [deeds(true), deeds(false)];
  if (!allowed.length) return `This token may not ${either(denied)} jobs.`;
  const first = `This token may ${new Intl.ListFormat("en-GB").format(allowed)} jobs.`;
  return denied.length ? `${first} It may not ${either(denied)} them.` : first;
}

function signIn(token) {
  if (!/^[!-~]+$/.test(token)) return complain("That is not a token. Paste it whole, with nothing else.");
  sessionStorage.setItem(TOKEN, token);
  clearMessages();
  render();
}

/** The form keeps its text and its files, for when the same user comes back with a new token. */
function lockOut(why) {
  sessionStorage.removeItem(TOKEN);
  me = null;
  forgetFeeds();
  sweepsSeen.clear();
  lastListed = {};
  byId("dialog").close();
  clearMessages();
  complain(why);
  render();
}

function signOut() {
  resetForm();
  lastCaller = null;
  lockOut("");
}

function setText(id, text) {
  // A screen reader would say it again.
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

const complain = (message) => setText("problem", message);
const announce = (...parts) => byId("notice").replaceChildren(...present(parts));

function clearMessages() {
  complain("");
  announce();
}

/** Does what a button stands for, once at a time. The button is not disabled, since it would lose the focus. */
async function act(pressed, work, onFailure = complain) {
  if (acting.has(pressed)) return;
  acting.add(pressed);
  pressed.ariaBusy = true;
  clearMessages();
  try {
    await work();
  } catch (failure) {
    (failure.status === 401 ? lockOut : onFailure)(failure.message);
  }
  acting.delete(pressed);
  pressed.ariaBusy = null;
}
