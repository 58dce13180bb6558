// All that the client asks of NATS: subscriptions, publishes and reads of single
// messages. That is what the permissions that Sandmeter ships allow an agent.
import { jetstream, JetStreamApiError, jetstreamManager } from "@nats-io/jetstream";
import type { JetStreamClient, JetStreamManager } from "@nats-io/jetstream";
import { RequestError } from "@nats-io/transport-node";
import type { MsgHdrs, NatsConnection } from "@nats-io/transport-node";
import { SandmeterError } from "./errors.js";
import type { Result } from "./generated/wire.js";
import { ignore, Scope, sleep, unlessAborted } from "./signals.js";

const requestTimeoutMs = 5_000;
const firstRetryMs = 20;
export const maxRetryMs = 1_000;

export interface Message {
  data: Uint8Array;
  headers?: MsgHdrs | undefined;
}

export interface Settings {
  patienceMs: number;
  startWithinMs: number | undefined;
  onResult: ((result: Result) => void) | undefined;
}

export class Link {
  /** Ends when the connection closes, and with it every wait. */
  readonly open = new Scope();
  #connected = true;

  private constructor(
    readonly nc: NatsConnection,
    private readonly js: JetStreamClient,
    private readonly manager: JetStreamManager,
    readonly settings: Settings,
  ) {
    void nc.closed().then((error) => this.open.end(error ?? new Error("the connection to NATS is closed")));
    void this.#watch();
  }

  static async over(nc: NatsConnection, settings: Settings): Promise<Link> {
    const options = { timeout: Math.min(requestTimeoutMs, settings.patienceMs) };
    return new Link(nc, jetstream(nc, options), await jetstreamManager(nc, { ...options, checkAPI: false }), settings);
  }

  async #watch(): Promise<void> {
    for await (const { type } of this.nc.status()) {
      if (type === "disconnect" || type === "reconnect") this.#connected = type === "reconnect";
    }
  }

  /** Listens until the signal is aborted. */
  subscribe(subject: string, until: AbortSignal, take: (message: Message) => void): void {
    until.throwIfAborted();
    const subscription = this.nc.subscribe(subject, {
      callback: (error, message) => {
        if (!error) take(message); // whatever a subscription misses is read from the stream
      },
    });
    until.addEventListener("abort", () => subscription.unsubscribe(), { once: true });
  }

  /** Tries again until it works or has failed for `patienceMs`. A `SandmeterError` is final. Nothing is tried while disconnected. */
  async retry<T>(signal: AbortSignal, attempt: () => Promise<T>): Promise<T> {
    const began = performance.now();
    for (let delay = firstRetryMs; ; delay = Math.min(2 * delay, maxRetryMs)) {
      signal.throwIfAborted();
      try {
        if (!this.#connected) throw new Error("not connected to NATS");
        return await unlessAborted(attempt(), signal);
      } catch (error) {
        signal.throwIfAborted();
        if (error instanceof SandmeterError) throw error;
        if (performance.now() - began > this.settings.patienceMs) {
          throw new Error(`gave up after ${this.settings.patienceMs} ms: ${String(error)}`, { cause: error });
        }
      }
      await sleep(delay, signal);
    }
  }

  /** Stores a command. `delivery.sent` is true from when it may have been stored. Until then `giveUp` stops it too. */
  async publish(op: string, body: Uint8Array, delivery: { sent: boolean }, signal: AbortSignal, giveUp?: AbortSignal): Promise<void> {
    const stored = await this.retry(signal, async () => {
      const earlier = delivery.sent;
      if (!earlier && giveUp?.aborted) return false;
      delivery.sent = true;
      try {
        await this.js.publish(`sandbox.cmd.${op}`, body);
        return true;
      } catch (error) {
        if (noResponders(error) || error instanceof JetStreamApiError) delivery.sent = earlier;
        if (!noResponders(error)) throw error;
        throw new Error("stream SANDBOX_COMMANDS is missing or unavailable; a consumer creates it when it starts", { cause: error });
      }
    });
    if (!stored) giveUp?.throwIfAborted();
  }

  /** Gives a subject's last message, or its first from a sequence. It asks the leader, since a replica may lag. */
  async read(stream: string, subject: string, signal: AbortSignal, from?: number): Promise<(Message & { seq: number }) | undefined> {
    const query = from === undefined ? { last_by_subj: subject } : { seq: from, next_by_subj: subject };
    const stored = await this.retry(signal, () => this.manager.streams.getMessage(stream, query));
    return stored ? { seq: stored.seq, data: stored.data, headers: stored.header } : undefined;
  }

  async close(): Promise<void> {
    this.open.end(new Error("the client was closed"));
    await this.nc.close().catch(ignore);
  }
}

export function noResponders(error: unknown): boolean {
  if (error instanceof RequestError) return error.isNoResponders();
  return error instanceof Error && noResponders(error.cause);
}

export function bufferOf(bytes: string | Uint8Array): Buffer {
  return typeof bytes === "string" ? Buffer.from(bytes) : Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
}
