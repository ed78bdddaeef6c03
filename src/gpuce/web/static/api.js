// The REST service. The token goes only into the Authorization header, which no other site can send for us.

const TOKEN = "gpuce-token";

class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(path, { headers, ...options } = {}) {
  const authorized = { ...headers, Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` };
  const response = await fetch(`api/v1/${path}`, { ...options, headers: authorized }).catch(() => {
    throw new Failure("The service does not answer.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Failure(error ?? `The service answered with status ${response.status}.`, response.status);
}

const json = async (path, options) => (await request(path, options)).json();
