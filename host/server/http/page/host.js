// Calls the host. The token is kept only in memory.

let token = "";

export function setToken(text) {
  token = text;
}

// Throws an error with the host's message and `status`.
async function call(route, body, signal) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const post = { method: "POST", headers: { ...headers, "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(route, { headers, signal, ...(body && post) });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
}

export async function pipelines() {
  return (await call("v1/pipelines")).json();
}

// Yields the chunks of a streamed completion.
export async function* complete(route, body, signal) {
  const response = await call(route, { ...body, stream: true, stream_options: { include_usage: true } }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The host closed the connection.");
}
