// The REST service. The token goes only into the Authorization header, which no other site can send for us.

const TOKEN = "gpuce-token";
const NO_ANSWER = "The service does not answer.";
// A connection that has died without a word would otherwise be waited for without end.
const GIVE_UP_MS = 120_000;

/** It has a `status` if the service has answered. */
class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  static of(status, body) {
    return new Failure(body?.error ?? `The service answered with status ${status}.`, status);
  }

  get mayPass() {
    return !this.status || this.status >= 500 || [408, 429].includes(this.status);
  }
}

const authorization = () => `Bearer ${sessionStorage.getItem(TOKEN)}`;

/** What `read` makes of the reply. */
async function request(path, read, { headers, ...options } = {}) {
  try {
    const response = await fetch(`api/v1/${path}`, { ...options, headers: { ...headers, Authorization: authorization() } });
    if (response.ok) return await read(response);
    throw Failure.of(response.status, await response.json().catch(() => null));
  } catch (error) {
    throw error instanceof Failure ? error : new Failure(NO_ANSWER);
  }
}

/** A whole number that JavaScript would round, such as a seed in a result, stays as it was written. */
const keepDigits = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;

const json = (path, options) =>
  request(path, async (response) => JSON.parse(await response.text(), keepDigits), {
    signal: AbortSignal.timeout(GIVE_UP_MS),
    ...options,
  });

const post = (path, body) =>
  json(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

/** Unlike `fetch`, this says how far it has got. */
function put(path, body, signal, onProgress = () => {}) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const sending = new XMLHttpRequest();
    sending.open("PUT", `api/v1/${path}`);
    sending.setRequestHeader("Authorization", authorization());
    sending.responseType = "json";
    sending.upload.onprogress = ({ loaded }) => onProgress(loaded);
    sending.onload = () => (sending.status < 300 ? resolve() : reject(Failure.of(sending.status, sending.response)));
    sending.onerror = () => reject(new Failure(NO_ANSWER));
    sending.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => sending.abort());
    sending.send(body);
  });
}

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** A plain link could not carry the token. */
const download = async (path, name) => save(await request(path, (response) => response.blob()), name);
