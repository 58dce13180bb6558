// Stands in for a model in docs/first-agent.md. It speaks just enough of the Chat
// Completions API, on loopback, and makes the same tool calls whatever it is asked.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

// Each step yields a tool call, and is given that call's result.
function* build() {
  yield ["write_file", { path: "site/index.html", content: "<h1>Helo</h1>\n" }];
  yield ["write_file", { path: "test.sh", content: "grep Hello site/index.html\n" }];
  yield ["run", { command: "bash test.sh" }];
  yield ["run", { command: "sed -i s/Helo/Hello/ site/index.html" }];
  return yield* testAndServe();
}

function* testAndServe() {
  const test = yield ["run", { command: "bash test.sh" }];
  if (!test.includes("exit 0")) return `The test fails: ${test}`;
  // Stand-ins share this machine's ports, so the server picks a free one.
  const id = yield ["start", { command: "python3 -u -m http.server 0 --bind 127.0.0.1 --directory site" }];
  for (let looks = 0; looks < 30; looks++) {
    const port = /port (\d+)/.exec(yield ["output", { id }]);
    if (port) return `The test passes. See the page with:\n${yield ["open_port", { port: port[1] }]}`;
  }
  return "The server did not start.";
}

// Plays the script up to where the conversation is, so nothing is kept between requests.
function reply(messages) {
  const script = messages.filter(({ role }) => role === "user").length === 1 ? build() : testAndServe();
  let step = script.next();
  for (const { role, content } of messages.slice(messages.findLastIndex(({ role }) => role === "user"))) {
    if (role === "tool") step = script.next(content);
  }
  if (step.done) return { role: "assistant", content: step.value };
  const [name, args] = step.value;
  const call = { id: `call_${messages.length}`, type: "function", function: { name, arguments: JSON.stringify(args) } };
  return { role: "assistant", content: null, tool_calls: [call] };
}

const server = createServer(async (request, response) => {
  try {
    const message = reply((await json(request)).messages);
    response.setHeader("content-type", "application/json").end(JSON.stringify({ choices: [{ message }] }));
  } catch (error) {
    response.writeHead(400).end(String(error));
  }
});
server.listen(0, "127.0.0.1", () => console.log(`export MODEL_URL=http://127.0.0.1:${server.address().port}/v1`));
