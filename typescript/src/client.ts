import { readFile } from "node:fs/promises";
import { connect as connectToNats, credsAuthenticator } from "@nats-io/transport-node";
import type { NodeConnectionOptions } from "@nats-io/transport-node";
import { having, run } from "./call.js";
import { SandmeterError } from "./errors.js";
import { status } from "./follow.js";
import type { AcquireCommand, AdoptCommand, CancelStatus, Listing, Result, Sandbox, UserCost } from "./generated/wire.js";
import { checkedId, newId } from "./ids.js";
import { Link } from "./link.js";
import type { ResultWith, StatusOptions, WaitOptions } from "./options.js";
import { Session } from "./session.js";
import { Target } from "./target.js";

export interface ConnectOptions {
  /** NATS servers, comma-separated, as in `NATS_URL`. It may hold a token, or a user and password. There is no default. */
  url: string | undefined;
  /** The path of a NATS credentials file. */
  creds?: string | undefined;
  /** More options for the connection, such as `tls`. */
  nats?: NodeConnectionOptions | undefined;
  /** How long a call puts up with NATS being unreachable, and waits for a result that is overdue. The default is 3 minutes. */
  patienceMs?: number | undefined;
  /** How long a command may wait for a consumer before it expires. The default is 5 minutes. */
  start_within_ms?: number | undefined;
  /** Sees every result before its caller does. That is how to learn of a move or a restore during a call that gives none, such as `upload`. */
  onResult?: ((result: Result) => void) | undefined;
}

export interface AcquireOptions extends WaitOptions, Omit<AcquireCommand, "id" | "user_id" | "session_id"> {
  /** Is made up if it is absent. With the ID of an open or lapsed session, `acquire` renews that one. */
  session_id?: string | undefined;
}

/** Connects to a deployment's NATS. Once connected, it reconnects for ever. */
export async function connect(options: ConnectOptions): Promise<Sandmeter> {
  const nc = await connectToNats({
    name: "sandmeter-agent",
    maxReconnectAttempts: -1,
    reconnectTimeWait: 250,
    pingInterval: 10_000,
    ignoreAuthErrorAbort: true,
    ...serversOf(options.url),
    ...(options.creds && { authenticator: credsAuthenticator(await readFile(options.creds)) }),
    ...options.nats,
  });
  const { patienceMs = 180_000, start_within_ms, onResult } = options;
  return new Sandmeter(await Link.over(nc, { patienceMs, startWithinMs: start_within_ms, onResult }));
}

/** The NATS client does not read credentials from a URL. No error here repeats the URL, which may hold them. */
function serversOf(list: string | undefined): NodeConnectionOptions {
  const urls = (list ?? "").split(",").map((server) => {
    const text = server.includes("://") ? server.trim() : `nats://${server.trim()}`;
    const url = URL.canParse(text) ? new URL(text) : undefined;
    if (!url?.host) throw new TypeError("url must be like nats://host:4222; `sandmeter up` prints one as NATS_URL");
    return url;
  });
  const login = urls.find((url) => url.username);
  const [user, pass] = [decodeURIComponent(login?.username ?? ""), decodeURIComponent(login?.password ?? "")];
  return {
    servers: urls.map((url) => url.host),
    ...(urls.some((url) => url.protocol === "tls:") && { tls: {} }),
    ...(pass ? { user, pass } : user && { token: user }),
  };
}

/** Sends commands over one connection, for any number of users. */
export class Sandmeter {
  readonly #link: Link;

  /** @internal */
  constructor(link: Link) {
    this.#link = link;
  }

  /** Opens a session on the user's sandbox, which is reused, resumed or created. If `signal` comes first, it may still open, and lapses by itself. */
  async acquire(userId: string, { signal, session_id = newId(), ...fields }: AcquireOptions = {}): Promise<Session & { sandbox: Sandbox }> {
    const ids = { user_id: userId, session_id };
    const { sandbox } = having(await run(this.#link, "acquire", { ...fields, ...ids }, signal), "sandbox");
    return new Session(new Target(this.#link, ids), sandbox) as Session & { sandbox: Sandbox };
  }

  /** Attaches to a session that was opened earlier. It does no I/O. */
  session(userId: string, sessionId: string): Session {
    return new Session(new Target(this.#link, { user_id: userId, session_id: sessionId }));
  }

  /** As `Session.status`. */
  status(userId: string, id: string, options: StatusOptions = {}): Promise<ResultWith<"status">> {
    return status(this.#link, userId, id, options);
  }

  /** As `Session.cancel`. */
  cancel(userId: string, id: string, options: WaitOptions = {}): Promise<CancelStatus> {
    return this.session(userId, "").cancel(id, options);
  }

  /** Gives the user's sandboxes, open sessions and running commands. */
  async list(userId: string, { signal }: WaitOptions = {}): Promise<Listing> {
    return having(await run(this.#link, "list", { user_id: userId }, signal), "list").list;
  }

  /** Gives what the user has spent in this UTC month, and their limit. */
  async usage(userId: string, { signal }: WaitOptions = {}): Promise<UserCost> {
    return having(await run(this.#link, "usage", { user_id: userId }, signal), "user_cost").user_cost;
  }

  /** Sets the most that the user may spend in a UTC month. Null goes back to the deployment's default. */
  async setLimit(userId: string, monthlyMicros: number | null, { signal }: WaitOptions = {}): Promise<UserCost> {
    return having(await run(this.#link, "set_limit", { user_id: userId, monthly_micros: monthlyMicros }, signal), "user_cost").user_cost;
  }

  /** Destroys all the user's sandboxes at every provider, with their files and checkpoints. */
  async terminate(userId: string, { signal, ...unknown }: WaitOptions = {}): Promise<ResultWith<"terminated">> {
    // An option that was meant to narrow it must not be dropped in silence.
    const [narrower] = Object.keys(unknown);
    if (narrower) throw new SandmeterError("invalid_command", `terminate takes no ${narrower}; see terminateWorkspace and Session.terminate`);
    return having(await run(this.#link, "terminate", { user_id: userId }, signal), "terminated");
  }

  /** Is `terminate` for one workspace. */
  async terminateWorkspace(userId: string, workspace: string, { signal }: WaitOptions = {}): Promise<ResultWith<"terminated">> {
    return having(await run(this.#link, "terminate", { user_id: userId, workspace: checkedId("workspace", workspace) }, signal), "terminated");
  }

  /** Makes a sandbox that was created elsewhere the user's, charging only from now. */
  async adopt(userId: string, provider: AdoptCommand["provider"], sandboxId: string, { signal }: WaitOptions = {}): Promise<Sandbox> {
    return having(await run(this.#link, "adopt", { user_id: userId, provider, sandbox_id: sandboxId }, signal), "sandbox").sandbox;
  }

  /** Closes the connection. Calls that are waiting reject with a `NoResultError`; nothing is cancelled or released. */
  close(): Promise<void> {
    return this.#link.close();
  }
}
