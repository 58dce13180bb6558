// Acquires a sandbox, streams a command's output, cancels it, and prints the cost.
//
//   npm install && NATS_URL=nats://127.0.0.1:4222 npm start
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { jetstream, jetstreamManager } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";

// The fields used here. api/schemas/result.json has them all.
interface Result {
  ok: boolean;
  error?: { code: string; message: string; retryable: boolean };
  sandbox?: { identity: string };
  exec?: { status: string; exit_code?: number };
  cost?: { total_micros: number };
}

// This client does not read credentials from a URL.
const url = new URL(process.env.NATS_URL ?? "nats://127.0.0.1:4222");
const [user, pass] = [url.username, url.password].map(decodeURIComponent);
const nc = await connect({
  servers: url.host,
  ...(url.protocol === "tls:" && { tls: {} }),
  ...(pass ? { user, pass } : user ? { token: user } : {}),
});
const js = jetstream(nc);
const { streams } = await jetstreamManager(nc);

// Sends a command and reads its stored result, which a reconnect cannot lose.
async function send(op: string, fields: object, id: string = randomUUID()): Promise<Result> {
  await js.publish(`sandbox.cmd.${op}`, JSON.stringify({ id, user_id: "ada", ...fields }));
  for (const deadline = Date.now() + 180_000; Date.now() < deadline; await sleep(100)) {
    const stored = await streams.getMessage("SANDBOX_RESULTS", { last_by_subj: `sandbox.result.${id}` });
    const result = stored?.json<Result>();
    if (result?.error) throw new Error(`${op}: ${result.error.code}: ${result.error.message}`);
    if (result) return result;
  }
  throw new Error(`${op} ${id} has no result yet; is a consumer running?`);
}

// Gives a command's stdout in order, each byte once.
async function* stdout(id: string, ended: () => boolean): AsyncGenerator<Uint8Array> {
  for (let seq = 1, have = 0; ; ) {
    const last = ended(); // all output is stored before the result
    const query = { seq, next_by_subj: `sandbox.output.${id}` };
    const msg = await streams.getMessage("SANDBOX_OUTPUT", query);
    if (!msg) {
      if (last) return;
      await sleep(100);
      continue;
    }
    seq = msg.seq + 1;
    if (msg.header.get("Sandmeter-Stream") !== "stdout") continue;
    const offset = Number(msg.header.get("Sandmeter-Offset"));
    if (offset > have) throw new Error(`the stream has dropped bytes ${have} to ${offset}`);
    const fresh = msg.data.subarray(have - offset);
    have += fresh.length;
    yield fresh;
  }
}

const session = { session_id: randomUUID() };
const { sandbox } = await send("acquire", { ...session, budget_micros: 500_000 });
console.log(`sandbox: ${sandbox?.identity}`);
try {
  const id = randomUUID();
  const exec = send("exec", { ...session, command: 'for i in $(seq 600); do echo "tick $i"; sleep 0.2; done' }, id);
  let ended = false;
  exec.finally(() => (ended = true)).catch(() => {}); // awaited below

  let seen = "";
  let cancelled = false;
  for await (const bytes of stdout(id, () => ended)) {
    process.stdout.write(bytes);
    seen += Buffer.from(bytes).toString();
    if (!cancelled && seen.includes("tick 3")) {
      cancelled = true;
      await send("cancel", { target_id: id });
    }
  }
  console.log(`status: ${(await exec).exec?.status}`);
} finally {
  const { cost } = await send("release", session);
  console.log(`cost: ${cost?.total_micros} micros`);
  await nc.close();
}
