// Acquires a sandbox, streams a command's output, cancels it, and prints the cost.
//
//   npm install && NATS_URL=nats://127.0.0.1:4222 npm start
import { CancelledError, connect } from "sandmeter";

const sandmeter = await connect({ url: process.env.NATS_URL });
const session = await sandmeter.acquire("ada", { budget_micros: 500_000 });
console.log(`sandbox: ${session.sandbox.identity}`);

const enough = new AbortController();
let seen = "";
try {
  await session.exec('for i in $(seq 600); do echo "tick $i"; sleep 0.2; done', {
    signal: enough.signal,
    onStdout(bytes) {
      process.stdout.write(bytes);
      seen += Buffer.from(bytes).toString();
      if (seen.includes("tick 3")) enough.abort();
    },
  });
} catch (error) {
  if (!(error instanceof CancelledError)) throw error;
  console.log(`status: ${error.result?.exec?.status}`);
} finally {
  console.log(`cost: ${(await session.release()).total_micros} micros`);
  await sandmeter.close();
}
