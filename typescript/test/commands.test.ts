import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { connect as dial, createServer } from "node:net";
import type { AddressInfo, Socket } from "node:net";
import { describe, test } from "node:test";
import type { TestContext } from "node:test";
import { CancelledError, connect, IdInUseError, newId, NoResultError, SandmeterError } from "sandmeter";
import type { ExecOptions } from "sandmeter";
import { eventually, open, Screen, shell, untilGo, url } from "./setup.js";

/** Stands between a client and NATS, so that a test can take NATS away from that client. */
async function relay(t: TestContext) {
  const [nats, through] = [new URL(url), new URL(url)];
  const sockets = new Set<Socket>();
  const state = { down: false };
  const server = createServer((near) => {
    if (state.down) return void near.destroy();
    const far = dial(Number(nats.port), nats.hostname);
    for (const socket of [near, far]) sockets.add(socket.on("error", () => socket.destroy()));
    near.pipe(far).pipe(near);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const cut = () => {
    state.down = true;
    for (const socket of sockets) socket.destroy();
  };
  t.after(() => {
    cut();
    server.close();
  });
  through.port = String((server.address() as AddressInfo).port);
  return { url: through.href, cut, mend: () => (state.down = false) };
}

describe("commands", { concurrency: 4 }, () => {
  test("output is exact, and the cost comes at the end", async (t) => {
    const { session } = await open(t, { env: { A: "a" }, workspace: "task-7", tools: ["sed"], budget_micros: 500_000 });
    assert.equal(session.sandbox.workspace, "task-7");
    assert.ok("sed" in (session.sandbox.capabilities?.tools ?? {}));
    const [stdout, stderr] = [new Screen(), new Screen()];
    const { exec } = await session.exec(String.raw`printf '\0\377'$A$B; cat; seq 1000 >&2; exit 7`, {
      env: { B: "b" }, stdin: "in", excerpt_bytes: 256, onStdout: stdout.write, onStderr: stderr.write,
    });
    assert.equal(stdout.bytes.toString("latin1"), "\x00\xffabin");
    assert.deepEqual([exec.exit_code, exec.truncated, stderr.bytes.length], [7, true, 3893]);
    assert.ok(exec.stderr.length <= 256);
    assert.ok(((await session.metrics())?.memory_percent ?? 0) > 0);
    const [soFar, total] = [await session.usage(), await session.release()];
    assert.ok(soFar.total_micros > 0 && total.total_micros >= soFar.total_micros);
  });

  test("a signal cancels, and so does a handler that throws", async (t) => {
    const { session } = await open(t);
    const stop = new AbortController();
    const failure = new Error("the disk is full");
    const cancelledBy = (cause: unknown) => (error: unknown) =>
      error instanceof CancelledError && error.cause === cause && error.result?.exec?.status === "cancelled";
    await assert.rejects(session.exec("echo hi; sleep 600", { signal: stop.signal, onStdout: () => stop.abort("enough") }), cancelledBy("enough"));
    await assert.rejects(session.exec("echo hi; sleep 600", { onStdout: () => Promise.reject(failure) }), cancelledBy(failure));
    await assert.rejects(session.exec("touch ran", { signal: stop.signal }), { code: "no_result", sent: false });
    assert.equal(await shell(session, "ls"), "");
  });

  test("a caller can stop waiting, and another process picks the command up", async (t) => {
    const { sandmeter, session } = await open(t);
    const [id, leave] = [newId(), new AbortController()];
    const line = `echo one; ${untilGo}; echo two; exit 4`;
    await assert.rejects(session.exec(line, { id, detach: leave.signal, onStdout: () => leave.abort() }), { code: "no_result", sent: true, id });
    const background = await session.background(line);
    const waiting = assert.rejects(session.wait(background.id), NoResultError);
    await eventually(async () => (await sandmeter.list(session.userId)).commands.length === 2);
    await sandmeter.close();
    await waiting;

    const next = await connect({ url });
    t.after(() => next.close());
    const again = next.session(session.userId, session.id);
    const [resumed, waited] = [new Screen(), new Screen()];
    const endings = Promise.all([again.resume(id, { onStdout: resumed.write, stdoutFrom: 2 }), again.wait(background.id, { onStdout: waited.write })]);
    await waited.shows("one");
    assert.equal((await again.status(id)).status.state, "running");
    await shell(again, "touch go");
    assert.deepEqual((await endings).map(({ exec }) => exec.exit_code), [4, 4]);
    assert.deepEqual([resumed.text, waited.text], ["e\ntwo\n", "one\ntwo\n"]);
  });

  test("picking up one stream gives what it has printed, though the newest output is the other's", async (t) => {
    const { session } = await open(t);
    const [id, stdout, stderr] = [newId(), new Screen(), new Screen()];
    const ending = session.exec(`echo out; ${untilGo}; echo err >&2; sleep 600`, { id, onStdout: stdout.write, onStderr: stderr.write });
    await stdout.shows("out");
    await shell(session, "touch go");
    await stderr.shows("err");

    const [waited, resumed] = [new Screen(), new Screen()];
    const later = [session.wait(id, { onStdout: waited.write }), session.resume(id, { onStdout: resumed.write })];
    await Promise.all([waited.shows("out"), resumed.shows("out")]);
    await session.cancel(id);
    await Promise.all([ending, ...later]);
    assert.deepEqual([waited.text, resumed.text], ["out\n", "out\n"]);
  });

  test("an ID runs once, and one that was never sent is not used up", async (t) => {
    const { session } = await open(t);
    const id = newId();
    await assert.rejects(session.resume(id, { signal: AbortSignal.timeout(100) }), NoResultError);
    // Every field, and text that Go and JavaScript could spell differently.
    const options: ExecOptions = {
      excerpt_bytes: 300, stdin: "x", run_as: "user", timeout_ms: 60_000, env: { b: "<&>\u2028\x7f\b\x01é😀", B: "", _: "/" }, cwd: ".", id,
    };
    for (const spelling of [options, options]) {
      const stdout = new Screen();
      await session.expect(session.sandbox.identity).exec("echo ran | tee -a runs", { ...spelling, onStdout: stdout.write });
      assert.equal(stdout.text, "ran\n");
    }
    const silent = await session.background("sleep 600", { id: newId(), env: {}, cwd: "", stdin: "" });
    const running = newId();
    const ending = session.exec("touch begun; sleep 600", { id: running });
    await shell(session, "until [ -e begun ]; do sleep .05; done");
    for (const used of [id, silent.id, running]) await assert.rejects(session.exec("echo other >>runs", { id: used }), IdInUseError);
    assert.equal(await session.cancel(running), "cancelled");
    assert.equal((await ending).exec.status, "cancelled");
    assert.equal(await shell(session, "cat runs"), "ran\n");
  });

  test("a slow handler and a lost connection lose nothing", async (t) => {
    const link = await relay(t);
    const [{ session }, direct] = [await open(t, { provider: "e2b" }, { url: link.url }), await connect({ url })];
    t.after(() => direct.close());
    const beside = direct.session(session.userId, session.id);
    const [id, sum] = [newId(), createHash("sha256")];
    let outage: Promise<void> | undefined;
    const finishUnseen = async () => {
      link.cut();
      await shell(beside, "touch go");
      await beside.wait(id);
      link.mend();
    };
    await session.exec(`head -c 6M /dev/urandom >f; head -c 1M f; ${untilGo}; tail -c 5M f`, {
      id,
      onStdout: (bytes) => {
        sum.update(bytes);
        return (outage ??= finishUnseen());
      },
    });
    assert.equal(await shell(session, "sha256sum <f"), `${sum.digest("hex")}  -\n`);
  });

  test("a call gives up on NATS in time, and says that it sent nothing", async (t) => {
    const link = await relay(t);
    const sandmeter = await connect({ url: link.url, patienceMs: 300 });
    t.after(() => sandmeter.close());
    link.cut();
    await assert.rejects(sandmeter.usage("ada"), NoResultError);
    await assert.rejects(sandmeter.usage("ada"), { code: "no_result", sent: false });
  });

  test("bad arguments are refused by name", async (t) => {
    const { sandmeter, session } = await open(t);
    const user = session.userId;
    const calls: [string, () => Promise<unknown>][] = [
      ["user_id", () => sandmeter.acquire("")],
      ["workspace", () => sandmeter.acquire(user, { workspace: "a b" })],
      ["lease_ms", () => sandmeter.acquire(user, { lease_ms: 999 })],
      ["tools", () => sandmeter.acquire(user, { tools: ["$(id)"] })],
      ["budget_micros", () => sandmeter.acquire(user, { budget_micros: NaN })],
      ["budget", () => sandmeter.acquire(user, { budget: 5 } as object)],
      ["id", () => session.exec("true", { id: "a.>" })],
      ["command", () => session.exec("echo \ud800")],
      ["timeout", () => session.exec("true", { timeout: 5 } as object)],
      ["excerpt_bytes", () => session.exec("true", { excerpt_bytes: 255, id: newId() })],
      ["stdin_base64", () => session.exec("true", { stdin: new Uint8Array(600_000) })],
      ["stdin_base64", () => session.exec("true", { stdin: new Uint8Array(9_000_000) })],
      ["expect_sandbox", () => session.expect(undefined as never).exec("true")],
      ["mode", () => session.writeFile("f", "", { mode: "rwx" })],
      ["mode", () => session.writeFile("f", new Uint8Array(600_000), { mode: "u+s" })],
      ["port", () => session.port(65536)],
      ["wait_ms", () => session.status("a", { wait_ms: 60_001 })],
      ["monthly_micros", () => sandmeter.setLimit(user, -1)],
      ["monthly_micros", () => sandmeter.setLimit(user, undefined as never)],
      ["workspace", () => sandmeter.terminateWorkspace(user, undefined as never)],
      ["workspace", () => sandmeter.terminate(user, { workspace: "a" } as object)],
      ["session_id", () => sandmeter.session(user, undefined as never).terminate()],
    ];
    for (const [field, call] of calls) await assert.rejects(call, { code: "invalid_command", retryable: false, message: new RegExp(`\\b${field}\\b`) });
    await assert.rejects(session.expect("e2b:other").exec("true"), (error) => error instanceof SandmeterError && error.result?.error?.code === "sandbox_changed");
    await assert.rejects(connect({ url: undefined }), /url must be/);
    assert.equal((await sandmeter.adopt(user, "miosa", session.sandbox.id)).identity, session.sandbox.identity);
    assert.equal((await sandmeter.terminate(user)).terminated.killed, 1);
  });

  test("a command that is too large is encoded once, and once more to name the field", async (t) => {
    const { session } = await open(t);
    const toJSON = t.mock.fn(() => "x".repeat(9_000_000));
    await assert.rejects(session.exec("true", { cwd: { toJSON } as never }), { code: "invalid_command", message: /\bcwd is too large/ });
    assert.equal(toJSON.mock.callCount(), 2);
  });

  test("a server is reached through its port, and another user learns nothing of it", async (t) => {
    const { sandmeter, session } = await open(t);
    const { id } = await session.background("echo secret >index.html; exec python3 -u -m http.server 0 --bind 127.0.0.1");
    const log = new Screen();
    const ending = session.wait(id, { onStdout: log.write });
    await log.shows("(http");
    const number = Number(/port (\d+)/.exec(log.text)?.[1]);
    const port = await session.port(number);
    assert.equal(await (await fetch(port.url, { headers: port.headers })).text(), "secret\n");

    const [eve, seen] = [sandmeter.session("eve", session.id), new Screen()];
    await assert.rejects(eve.wait(id, { onStdout: seen.write }), { code: "not_found" });
    await assert.rejects(eve.resume(id, { onStdout: seen.write }), IdInUseError);
    await assert.rejects(eve.port(number), { code: "session_not_found" });
    assert.equal(seen.text, "");
    assert.deepEqual(await sandmeter.list("eve"), { sandboxes: [], sessions: [], commands: [] });

    assert.equal((await sandmeter.setLimit(session.userId, 1)).limit_micros, 1);
    assert.equal((await ending).exec.status, "budget_exceeded");
    await assert.rejects(session.exec("true"), { code: "user_limit_exceeded", retryable: false });
    assert.equal((await sandmeter.usage("eve")).total_micros, 0);
  });

  test("a lease is kept alive", async (t) => {
    const { sandmeter, session } = await open(t, { workspace: "kept" });
    const failures: unknown[] = [];
    session.keepAlive({ lease_ms: 2000, onError: (error) => failures.push(error) });
    await sandmeter.acquire(session.userId, { workspace: "kept", lease_ms: 4000 });
    const sessions = async () => (await sandmeter.list(session.userId)).sessions.map(({ session_id }) => session_id);
    await eventually(async () => (await sessions()).join() === session.id);
    // A release is final even if a late renewal has let the session lapse just now. Through this object, it does not stop the renewals.
    await sandmeter.session(session.userId, session.id).release();
    await eventually(() => failures.length > 0);
    assert.equal((failures[0] as SandmeterError).code, "session_closed");
    assert.equal((await sandmeter.terminateWorkspace(session.userId, "kept")).terminated.killed, 1);
  });

  test("a terminal takes input and a new size", async (t) => {
    const { session } = await open(t, { provider: "e2b" });
    const screen = new Screen();
    const terminal = await session.terminal({ cols: 100, rows: 30, onData: screen.write });
    await terminal.write('first=$(stty size); echo $first; until [ "$(stty size)" != "$first" ]; do sleep .05; done; stty size; exit 3\n');
    await screen.shows("30 100");
    await assert.rejects(terminal.resize(0, 40), { code: "invalid_command" });
    await terminal.resize(120, 40);
    const { exec } = await terminal.wait();
    assert.deepEqual([exec.exit_code, exec.stdout_bytes], [3, screen.bytes.length]);
    assert.match(screen.text, /40 120/);
    await assert.rejects(terminal.write("true\n"), { code: "terminal_ended" });

    const unread = await session.terminal({ onData: () => new Promise(() => undefined) });
    await unread.close();
    assert.equal((await unread.wait()).exec.status, "cancelled");
  });
});
