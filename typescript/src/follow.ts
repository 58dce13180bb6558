// Commands that have output: an exec or a terminal, sent now or earlier.
import { Call, having, run } from "./call.js";
import { CancelledError, errorOf, hasCode, IdInUseError, isRetryable, SandmeterError } from "./errors.js";
import type { Result } from "./generated/wire.js";
import { checkedId } from "./ids.js";
import { maxRetryMs } from "./link.js";
import type { Link } from "./link.js";
import type { ExecOutcome, FollowOptions, OutputOptions, ResultWith, StatusOptions, WaitOptions } from "./options.js";
import { Output } from "./output.js";
import { onAbort, Scope, sleep } from "./signals.js";

/** Covers a consumer's death and the takeover of its commands. */
const cancelWaitMs = 30_000;
const maxStatusWaitMs = 60_000;
/** How long the cancel of a resumed command waits to hear that it has begun. */
const askLimitMs = 5_000;

export async function status(link: Link, user_id: string, id: string, { signal, ...rest }: StatusOptions): Promise<ResultWith<"status">> {
  return having(await run(link, "status", { ...rest, user_id, target_id: checkedId("target_id", id) }, signal, rest.wait_ms), "status");
}

/** Asks for a command's status until a consumer has room to answer. */
async function statusWithRetry(call: Call, signal: AbortSignal, wait_ms = 0): Promise<ResultWith<"status">> {
  for (;;) {
    try {
      return await status(call.link, call.userId, call.id, { signal, wait_ms });
    } catch (error) {
      if (!isRetryable(error)) throw error;
    }
    await sleep(maxRetryMs, signal);
  }
}

/** Output does not name its user. So none is passed on from a command that we did not send until a consumer has said whose it is. */
class Ownership {
  confirmed: boolean;

  constructor(private readonly call: Call) {
    this.confirmed = call.request !== undefined;
  }

  /** Resolves to whether a consumer has begun the command, and rejects with `not_found` if it is another user's. */
  async begun(signal: AbortSignal): Promise<boolean> {
    if (!this.confirmed && (await statusWithRetry(this.call, signal)).status.state !== "not_started") this.confirmed = true;
    return this.confirmed;
  }
}

/** Sends a command if need be, passes on its output, and cancels it when the caller says so. */
export async function follow(call: Call, options: FollowOptions, onMessage?: () => void): Promise<ExecOutcome> {
  const life = new Scope(call.link.open.signal, options.detach);
  const unwanted = new Scope(options.signal);
  const ownership = new Ownership(call);
  let unconfirmed: NodeJS.Timeout | undefined;
  let cancelling: Promise<void> | undefined;
  let output: Output, result: Result;
  const stopTiming = onAbort(unwanted.signal, () => {
    const limit = Math.min(cancelWaitMs, call.link.settings.patienceMs);
    unconfirmed = setTimeout(() => life.end(new Error("the cancel was not confirmed", { cause: unwanted.signal.reason })), limit);
  });
  let stopWatching: (() => void) | undefined;
  try {
    output = new Output(call.link, call.id, options, life.signal, {
      async admit(message) {
        call.refuseForeign(message);
        await ownership.begun(life.signal);
        onMessage?.();
      },
      handlerFailed: (error) => unwanted.end(error),
    });
    await call.send(life.signal, unwanted.signal);
    stopWatching = onAbort(unwanted.signal, () => {
      cancelling = cancel(call, ownership, life, unwanted.signal.reason).catch((error: unknown) => life.end(error));
    });
    const ending = call.result(life.signal).then((result) => {
      ownership.confirmed = true;
      stopTiming();
      clearTimeout(unconfirmed);
      return result;
    });
    result = await output.relayUntil(ending, call.known);
    call.link.settings.onResult?.(result);
    await output.finish(result);
    if (result.exec?.status === "running") await cancelling;
  } catch (error) {
    throw hasCode(error, "not_found") ? new IdInUseError(call.id) : call.explain(error);
  } finally {
    stopTiming();
    stopWatching?.();
    clearTimeout(unconfirmed);
    life.end();
    unwanted.end();
  }
  if (result.error) throw errorOf(result.error, result);
  if (cancelling && (result.exec?.status === "cancelled" || result.exec?.status === "running")) {
    throw new CancelledError(result, unwanted.signal.reason);
  }
  output.check(result);
  return having(result, "exec");
}

/** Does not wait for the cancel's own result: the target's says what happened. */
async function cancel(call: Call, ownership: Ownership, life: Scope, reason: unknown): Promise<void> {
  // Cancelling an ID that nobody has sent would use it up.
  const asking = new Scope(life.signal, AbortSignal.timeout(askLimitMs));
  const begun = await ownership.begun(asking.signal).catch(() => false);
  asking.end();
  if (begun) await Call.of(call.link, "cancel", { user_id: call.userId, target_id: call.id }).send(life.signal);
  else life.end(reason);
}

/** Follows a command that was sent earlier to its true end, and never cancels it. */
export async function wait(call: Call, options: OutputOptions & WaitOptions): Promise<ExecOutcome> {
  const life = new Scope(call.link.open.signal, options.signal);
  const ownership = new Ownership(call);
  let output: Output, result: Result;
  try {
    output = new Output(call.link, call.id, options, life.signal, {
      admit: () => ownership.begun(life.signal),
      handlerFailed: (error) => life.end(error),
    });
    result = await output.relayUntil(askUntilEnded(call, life.signal), true);
    ownership.confirmed = true;
    await output.finish(result);
  } catch (error) {
    throw call.explain(error);
  } finally {
    life.end();
  }
  if (result.status?.error) throw errorOf(result.status.error, result);
  if (!result.exec) throw new SandmeterError("not_found", `command ${call.id} is not an exec or a terminal`, { result });
  output.check(result);
  return having(result, "exec");
}

async function askUntilEnded(call: Call, signal: AbortSignal): Promise<Result> {
  for (const overdue = performance.now() + call.withinMs; performance.now() < overdue; ) {
    // Paced, since a consumer may answer before the wait is over.
    const next = performance.now() + maxRetryMs;
    const result = await statusWithRetry(call, signal, maxStatusWaitMs);
    if (result.status.state === "ended") return result;
    await sleep(next - performance.now(), signal);
  }
  throw new Error("it has not ended in the longest time that a command can take");
}
