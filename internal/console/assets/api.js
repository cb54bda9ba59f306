// Requests to the server. The session is in a cookie that no script can read.

export class Refusal extends Error {
  constructor(status, body) {
    const problems = (body.problems ?? []).map((p) => `${p.file}:${p.line}: ${p.message}; ${p.remedy}`);
    const fields = (body.errors ?? []).map((e) => `${e.location}: ${e.message}`);
    super([body.detail ?? `the server answered ${status}`, ...problems, ...fields].join("\n"));
    this.status = status;
  }
}

export async function call(method, route, { body, token } = {}) {
  const headers = { "Sluice-Console": "1", "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  let response;
  try {
    response = await fetch(`v1/${route}`, { method, headers, body: JSON.stringify(body), cache: "no-store", signal: AbortSignal.timeout(method === "GET" ? 60_000 : 600_000) });
  } catch {
    throw new Refusal(0, { detail: "the server cannot be reached" });
  }
  if (!response.ok) throw new Refusal(response.status, await response.json().catch(() => ({})));
  // The server writes an empty list as null.
  return JSON.parse(await response.text(), (_, value) => value ?? []);
}

// queryOf leaves out the parameters that are empty.
export function queryOf(params = {}) {
  const text = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return text && `?${text}`;
}

export const get = (route, params) => call("GET", route + queryOf(params));
export const post = (route, body = {}) => call("POST", route, { body });

// lastOf remembers the answer for the latest key, for what does not change once it is whole.
export function lastOf(fetcher) {
  let last = {};
  return async (...args) => {
    const key = JSON.stringify(args);
    if (last.key !== key || last.answer.pending > 0) last = { key, answer: await fetcher(...args) };
    return last.answer;
  };
}
