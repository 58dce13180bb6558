// Drives `sandmeter mcp`, whose path is in SANDMETER, with the official MCP client.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import type { TestContext } from "node:test";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { connect, newId } from "sandmeter";
import { eventually, open, untilGo, url } from "./setup.js";

const program = process.env.SANDMETER ?? assert.fail("set SANDMETER to the path of the sandmeter program");

async function serve(t: TestContext, ...args: string[]) {
  const [user, host, sandmeter] = [newId(), new Client({ name: "test", version: "1" }), await connect({ url })];
  t.after(() => Promise.all([host.close(), sandmeter.close()]));
  await host.connect(new StdioClientTransport({ command: program, args: ["mcp", "-u", user, ...args], env: process.env as Record<string, string> }));
  const answer = async (isError: boolean, name: string, given: Record<string, unknown> = {}, signal?: AbortSignal) => {
    const result = await host.callTool({ name, arguments: given }, undefined, { signal });
    const text = (result.content as { text: string }[]).map((block) => block.text).join("\n");
    assert.equal(result.isError ?? false, isError, text);
    return text;
  };
  return { user, host, sandmeter, call: answer.bind(undefined, false), fail: answer.bind(undefined, true) };
}

const field = (text: string, name: string) => new RegExp(`^${name}: (.*)$`, "m").exec(text)?.[1] ?? assert.fail(`no ${name} in: ${text}`);

describe("sandmeter mcp", { concurrency: 3 }, () => {
  test("it wakes no sandbox until it must, and releases it at the end", async (t) => {
    const { user, host, sandmeter, call } = await serve(t, "-w", "task", "--budget", "0.5");
    const { tools } = await host.listTools();
    assert.deepEqual(tools.map(({ name }) => name).sort(), ["cancel", "exec", "list_files", "port", "read_file", "status", "usage", "write_file"]);
    for (const { name, inputSchema } of tools) assert.ok(inputSchema.properties, name);
    assert.match(await call("usage"), /cost: \$0\.000000\nbudget: \$0\.500000/);
    assert.deepEqual((await sandmeter.list(user)).sandboxes, []);

    await Promise.all([call("write_file", { path: "bin/hi", content: "echo héllo; cat; exit 3\n", mode: "755" }), call("list_files")]);
    assert.match(await call("exec", { command: "./hi", cwd: "bin", stdin: "in" }), /exit_code: 3\n--- stdout ---\nhéllo\nin\n$/);
    assert.equal(await call("read_file", { path: "bin/hi" }), "echo héllo; cat; exit 3\n");
    assert.equal(await call("list_files", { path: "bin" }), "hi\t25\n");
    assert.match(await call("usage"), /cost: \$0\.0*[1-9]/);
    assert.deepEqual((await sandmeter.list(user)).sessions.map(({ workspace }) => workspace), ["task"]);
    await host.close();
    await eventually(async () => (await sandmeter.list(user)).sessions.length === 0);
  });

  test("answers are short, and lead to the rest", async (t) => {
    const { call } = await serve(t);
    const long = await call("exec", { command: "mkdir many; cd many; touch $(seq 1000 1249); head -c 9 /dev/zero >../zeros; yes é | head -n 7000" });
    assert.ok(long.length < 5000);
    const path = /All of it is in (\S+)/.exec(long)?.[1];
    const [, head, offset] = /^([^[]*)\n\[.*offset (\d+) for more/.exec(await call("read_file", { path })) ?? [];
    assert.equal(head + (await call("read_file", { path, offset: Number(offset) })), "é\n".repeat(7000));
    assert.match(await call("list_files", { path: "many" }), /^1199\t0\n.*offset 200 for more/m);
    assert.match(await call("list_files", { path: "many", offset: 200 }), /^1200\t0\n[^[]*1249\t0\n$/);
    assert.match(await call("read_file", { path: "zeros" }), /binary file of 9 bytes/);
  });

  test("long work is watched, served and cancelled", async (t) => {
    const { user, sandmeter, call } = await serve(t);
    const slow = field(await call("exec", { command: `${untilGo}; exit 5`, wait_ms: 0 }), "id");
    const server = field(await call("exec", { command: "echo page >index.html; exec python3 -u -m http.server 0 --bind 127.0.0.1", background: true }), "id");
    let log = "";
    await eventually(async () => (log = await call("status", { target_id: server, wait_ms: 100 })).includes("(http"));
    const port = await call("port", { port: Number(/port (\d+)/.exec(log)?.[1]) });
    const headers = [...port.matchAll(/^header: (.+?): (.*)$/gm)].map(([, name, value]) => [name, value]);
    assert.equal(await (await fetch(field(port, "url"), { headers })).text(), "page\n");
    assert.equal(field(await call("cancel", { target_id: server }), "status"), "cancelled");
    await call("write_file", { path: "go", content: "" });
    assert.equal(field(await call("status", { target_id: slow, wait_ms: 40_000 }), "exit_code"), "5");

    const giveUp = new AbortController();
    const abandoned = assert.rejects(call("exec", { command: "sleep 600" }, giveUp.signal));
    const running = async () => (await sandmeter.list(user)).commands.length;
    await eventually(async () => (await running()) === 1);
    giveUp.abort();
    await abandoned;
    await eventually(async () => (await running()) === 0);
  });

  test("errors name the field and say what to do", async (t) => {
    const { call, fail } = await serve(t);
    assert.match(await fail("exec", { command: "true", timeout_ms: 0 }), /invalid_command: timeout_ms must be/);
    assert.match(await fail("exec", { command: "true", run_as: "admin" }), /invalid_command: run_as must be/);
    assert.match(await fail("exec", { cmd: "true" }), /invalid_command: .*cmd/);
    assert.match(await fail("exec", { command: null }), /invalid_command: .*missing.*command/);
    assert.match(await call("exec", { command: "true", cwd: null, env: null, background: null }), /exit_code: 0/);
    assert.match(await fail("port", { port: "80" }), /invalid_command: .*port/);
    assert.match(await fail("write_file", { path: "f", content: "", mode: "rwx" }), /invalid_command: mode must be/);
    assert.match(await fail("read_file", { path: "absent" }), /not_found.*\n.*list_files/);
    assert.match(await call("exec", { command: "sleep 600", timeout_ms: 100 }), /timed_out\n.*timeout_ms/);

    const { id } = await (await open(t)).session.exec("echo secret");
    for (const tool of ["status", "cancel"]) assert.doesNotMatch(await fail(tool, { target_id: id }), /secret/);
  });

  test("a closed session is followed by another, within the one budget", async (t) => {
    const { user, sandmeter, call, fail } = await serve(t, "--budget", "0.0005");
    await call("exec", { command: "echo kept >f" });
    const [first] = (await sandmeter.list(user)).sessions;
    const spent = (await sandmeter.session(user, first.session_id).release()).total_micros;
    assert.match(await call("exec", { command: "cat f; sleep 600" }), /budget_exceeded\n.*tell the user.\n--- stdout ---\nkept/);
    assert.ok(spent > 0);
    assert.match(await fail("list_files"), new RegExp(`budget_exceeded.* budget of ${500 - spent} micros.*\\n.*--budget`));
    const total = Math.round(1e6 * Number(field(await call("usage"), "cost").slice(1)));
    assert.ok(total >= 500, `${total} micros in all, of which ${spent} in the first session`);
  });
});
