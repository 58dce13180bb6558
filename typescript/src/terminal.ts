import type { Call } from "./call.js";
import { CancelledError, errorOf, NoResultError, SandmeterError } from "./errors.js";
import { follow } from "./follow.js";
import type { TerminalReply } from "./generated/wire.js";
import { bufferOf, noResponders } from "./link.js";
import type { ExecOutcome, TerminalOptions } from "./options.js";
import { ignore, Scope, unlessAborted } from "./signals.js";

const inputChunk = 16 << 10;
/** Longer than a consumer gives the provider for one request. */
const requestTimeoutMs = 15_000;

/** An interactive shell. Close it when done. */
export class Terminal {
  /** The ID of the terminal's command. */
  readonly id: string;
  readonly #call: Call;
  readonly #wanted: Scope;
  readonly #ending: Promise<ExecOutcome>;
  #typing: Promise<void> = Promise.resolve();

  /** @internal */
  private constructor(call: Call, { onData, signal }: TerminalOptions, ready: () => void) {
    this.id = call.id;
    this.#call = call;
    this.#wanted = new Scope(signal);
    // Output is always listened to, since its first message says that the shell takes input.
    const onStdout = (bytes: Uint8Array) => (this.#wanted.signal.aborted ? undefined : unlessClosed(onData?.(bytes), this.#wanted.signal));
    this.#ending = follow(call, { onStdout, signal: this.#wanted.signal }, ready).finally(() => this.#wanted.end());
  }

  /** @internal */
  static open(call: Call, options: TerminalOptions): Promise<Terminal> {
    return new Promise((resolve, reject) => {
      const terminal: Terminal = new Terminal(call, options, () => resolve(terminal));
      terminal.#ending.then(() => resolve(terminal), reject);
    });
  }

  /**
   * Types raw input, after any that is still on its way. Input that may have arrived is never
   * sent again: the error is then `outcome_unknown`, and the terminal can still be used.
   */
  write(input: string | Uint8Array): Promise<void> {
    const bytes = Buffer.from(input); // a copy, since the caller may use its buffer again
    const typed = this.#typing.then(async () => {
      for (let at = 0; at < bytes.length; at += inputChunk) await this.#request("input", bytes.subarray(at, at + inputChunk));
    });
    this.#typing = typed.catch(ignore);
    return typed;
  }

  /** Changes the window's size. */
  resize(cols: number, rows: number): Promise<void> {
    return this.#request("resize", bufferOf(JSON.stringify({ cols, rows })));
  }

  /** Gives the result once the shell has ended and `onData` has had all its output. */
  async wait(): Promise<ExecOutcome> {
    try {
      return await this.#ending;
    } catch (error) {
      if (error instanceof CancelledError && error.cause === closed) return error.result as ExecOutcome;
      throw error;
    }
  }

  /** Ends the shell, and discards output that is still to come. It rejects only if no result came. */
  async close(): Promise<void> {
    this.#wanted.end(closed);
    await this.#ending.catch((error: unknown) => {
      if (error instanceof NoResultError) throw error;
    });
  }

  /** Tries again only while it is certain that nobody got the request. */
  async #request(kind: "input" | "resize", body: Uint8Array): Promise<void> {
    const { link } = this.#call;
    const ended = new SandmeterError("terminal_ended", `terminal ${this.id} has ended`);
    const reply = await link.retry(link.open.signal, async () => {
      if (this.#wanted.signal.aborted) throw ended;
      try {
        const timeout = Math.min(requestTimeoutMs, link.settings.patienceMs);
        return (await link.nc.request(`sandbox.terminal.${this.id}.${kind}`, body, { timeout })).json<TerminalReply>();
      } catch (cause) {
        if (!noResponders(cause)) throw new SandmeterError("outcome_unknown", `terminal ${this.id} did not confirm the request`, { cause });
        if (await link.read("SANDBOX_RESULTS", `sandbox.result.${this.id}`, link.open.signal)) throw ended;
        throw new Error(`no consumer holds terminal ${this.id}`, { cause });
      }
    });
    if (reply.error) throw errorOf(reply.error);
  }
}

const closed = new Error("the terminal was closed");

/** Keeps a handler that never finishes from holding up `close`. */
async function unlessClosed(handled: unknown, signal: AbortSignal): Promise<void> {
  await unlessAborted(Promise.resolve(handled), signal).catch((error: unknown) => {
    if (!signal.aborted) throw error;
  });
}
