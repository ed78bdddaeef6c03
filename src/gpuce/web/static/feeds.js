// Keeping the service's answers fresh. A view is drawn from what its feeds have so far, so none holds up another.

const LIVE_MS = 2000;
const PATIENCE_MS = 4000;
const LONGEST_REST_MS = 15_000;
// Those of earlier views are kept, so that Back shows at once what was there.
const FEEDS_KEPT = 40;

const feeds = new Map();
let feedsInView = new Set();

/**
 * The feed for a path of the service. It is asked for as long as views use it.
 *
 * - `every` is the pause after an answer. With Infinity, it is asked again only when `version` changes.
 * - `load(signal, last)` takes the place of a plain request. `last` is the latest value, if that is up to date.
 * - `waitsMs` is how long the service may then hold the request until something changes.
 * - A `slow` one may take its time, and rests in proportion. The view itself says what is wrong with it.
 */
function feed(path, options = {}) {
  const found = feeds.get(path) ?? new Feed();
  feeds.delete(path);
  feeds.set(path, found);
  feedsInView.add(found);
  found.options = { every: LIVE_MS, waitsMs: 0, load: (signal) => json(path, { signal }), ...options };
  return found;
}

/** What `draw` returns. The feeds that it uses go on, and the others stop. */
function withFeeds(draw) {
  feedsInView = new Set();
  const drawn = draw();
  for (const one of feeds.values()) feedsInView.has(one) && !document.hidden ? one.plan() : one.stop();
  for (const path of [...feeds.keys()].slice(0, -FEEDS_KEPT)) feeds.delete(path);
  return drawn;
}

function refreshFeeds() {
  for (const one of feeds.values()) one.stop();
  render();
}

function forgetFeeds() {
  for (const one of feeds.values()) one.stop();
  feeds.clear();
}

const silentFeeds = () => [...feedsInView].filter((one) => one.silent && !one.options.slow);

class Feed {
  options;
  value;
  failure;
  answeredAt = Date.now();
  // Whether an answer is overdue, or the last request failed in a way that may pass.
  silent = false;
  #asking;
  #timer;
  // The version that the last request was for, when it ended, and what a request costs the service.
  #last;

  plan() {
    if (this.#asking) return;
    clearTimeout(this.#timer);
    if (!this.#last) return void this.#ask();
    const { every, version, slow } = this.options;
    const pause = this.silent ? LIVE_MS : version === this.#last.version ? every : 0;
    const rest = slow ? Math.min(4 * this.#last.costMs, LONGEST_REST_MS) : 0;
    const due = this.#last.endedAt + Math.max(pause, rest);
    if (due < Infinity) this.#timer = setTimeout(() => this.#ask(), due - performance.now());
  }

  stop() {
    clearTimeout(this.#timer);
    this.#asking?.abort();
    this.#asking = this.#last = null;
  }

  async #ask() {
    const { load, version, waitsMs } = this.options;
    const { signal } = (this.#asking = new AbortController());
    const last = this.#last && !this.silent ? this.value : undefined;
    const waits = last ? waitsMs : 0, beganAt = performance.now();
    this.#timer = setTimeout(() => this.#fallSilent(), waits + PATIENCE_MS);
    const outcome = await load(AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]), last).then(
      (value) => ({ value }),
      (failure) => ({ failure }),
    );
    if (signal.aborted) return;
    const endedAt = performance.now();
    this.#last = { version, endedAt, costMs: waits ? this.#last.costMs : endedAt - beganAt };
    this.#asking = null;
    this.#take(outcome);
  }

  #take({ value, failure }) {
    if (failure?.status === 401) return lockOut(failure.message);
    this.failure = failure;
    if (failure?.mayPass) return this.#fallSilent();
    Object.assign(this, { value, silent: false, answeredAt: Date.now() });
    render();
  }

  #fallSilent() {
    this.silent = true;
    render();
  }
}

/** What stands in for a feed that has no value. */
const pending = ({ failure }, waiting = "Loading…") =>
  failure?.status ? notes(failure.message) : el("p.dim", {}, waiting);
