import { Call, having, run } from "./call.js";
import { download, upload } from "./copy.js";
import { hasCode, isRetryable } from "./errors.js";
import { read, readPiece, write } from "./files.js";
import { follow, status, wait } from "./follow.js";
import type { CancelStatus, CheckpointResult, Cost, PortResult, Sample, Sandbox } from "./generated/wire.js";
import { checkedId } from "./ids.js";
import type * as o from "./options.js";
import { ignore, Scope, sleep } from "./signals.js";
import type { Target } from "./target.js";
import { Terminal } from "./terminal.js";

const terminalTimeoutMs = 3_600_000;

/** A hold on a user's sandbox. A relative path in the sandbox starts at its home. */
export class Session {
  readonly id: string;
  readonly userId: string;
  /** The one that `acquire` gave, with its capabilities. A session can move: each result names the sandbox that it used. */
  readonly sandbox: Sandbox | undefined;
  readonly #target: Target;
  /** Ends when this object releases or terminates the session. */
  readonly #held: Scope;

  /** @internal */
  constructor(target: Target, sandbox?: Sandbox, held = new Scope()) {
    this.id = target.fields.session_id;
    this.userId = target.fields.user_id;
    this.sandbox = sandbox;
    this.#target = target;
    this.#held = held;
  }

  /** Gives the same session, whose commands run only in the sandbox with that identity, and otherwise fail with `sandbox_changed`. */
  expect(identity: string): Session {
    // Left out, it would lift the guard; empty, it is refused.
    return new Session(this.#target.expect(identity || ""), this.sandbox, this.#held);
  }

  /** Runs a command line in a bash login shell. How it ended is in `exec`: a non-zero exit, a timeout or a spent budget is no error. */
  async exec(command: string, options: o.ExecOptions = {}): Promise<o.ExecOutcome> {
    const { onStdout, onStderr, stdoutFrom, stderrFrom, signal, detach, ...fields } = options;
    return follow(this.#target.execCall(command, fields, false), { onStdout, onStderr, stdoutFrom, stderrFrom, signal, detach });
  }

  /** Starts a command, and resolves once it runs. The result's `id` is for `wait`, `status` and `cancel`. `signal` cancels the start. */
  async background(command: string, options: o.CommandOptions & Pick<o.FollowOptions, "signal"> = {}): Promise<o.ExecOutcome> {
    const { signal, ...fields } = options;
    return follow(this.#target.execCall(command, fields, true), { signal });
  }

  /**
   * Picks up an exec that was sent earlier, by this process or another, up to 24 hours after it ended. From there
   * on it is like `exec`. An ID that no consumer has begun is waited for until `signal`, and is then left as it is.
   */
  async resume(id: string, options: o.FollowOptions = {}): Promise<o.ExecOutcome> {
    return follow(Call.earlier(this.#target.link, this.userId, id), options);
  }

  /** Follows an exec that was sent earlier, in the background or not, to its true exit code. It never cancels, and renews no lease. */
  async wait(id: string, options: o.OutputOptions & o.WaitOptions = {}): Promise<o.ExecOutcome> {
    return wait(Call.earlier(this.#target.link, this.userId, id), options);
  }

  /** Says how one of the user's commands stands. Once `status.state` is `ended`, `exec` is that command's. */
  status(id: string, options: o.StatusOptions = {}): Promise<o.ResultWith<"status">> {
    return status(this.#target.link, this.userId, id, options);
  }

  /** Ends one of the user's execs or terminals. If it has not started, it never will. */
  async cancel(id: string, { signal }: o.WaitOptions = {}): Promise<CancelStatus> {
    return having(await run(this.#target.link, "cancel", { user_id: this.userId, target_id: id }, signal), "cancel").cancel.status;
  }

  /** Opens a shell, and resolves once it takes input. */
  async terminal(options: o.TerminalOptions = {}): Promise<Terminal> {
    const { onData, signal, ...fields } = options;
    const call = Call.of(this.#target.link, "terminal", { ...fields, ...this.#target.fields }, fields.timeout_ms ?? terminalTimeoutMs);
    return Terminal.open(call, { onData, signal });
  }

  /** Gives a URL that reaches a port in the sandbox. Every request needs its `headers`. */
  async port(port: number, { signal }: o.WaitOptions = {}): Promise<PortResult> {
    return having(await run(this.#target.link, "port", { ...this.#target.fields, port }, signal), "port").port;
  }

  /**
   * Copies a local file or folder into the sandbox, with its permissions. A folder's contents are added to the folder
   * `remote`, which is made if need be; that takes tar and gzip there. Nothing changes until all has arrived.
   */
  upload(local: string, remote: string, options: o.CopyOptions = {}): Promise<o.Copied> {
    return upload(this.#target, local, remote, options);
  }

  /**
   * Copies a file or folder out of the sandbox. A folder's contents are added to the folder `local`. The sandbox is not
   * trusted: nothing is written outside `local` or through a link, no link that leads out of it is made, and no file gets a set-ID bit.
   */
  download(remote: string, local: string, options: o.CopyOptions = {}): Promise<o.Copied> {
    return download(this.#target, remote, local, options);
  }

  /** Replaces a file of any size in one step, making parent folders, and gives its size. */
  writeFile(path: string, content: o.Content, options: o.WriteOptions = {}): Promise<number> {
    return write(this.#target, path, content, options);
  }

  /** Gives a file in pieces, all from one sandbox. Of one that is growing, it gives as much as was there at first. */
  readStream(path: string, options: o.CopyOptions = {}): AsyncIterable<Uint8Array> {
    return read(this.#target, path, options);
  }

  /** Reads up to 512 KiB of a file from an offset, and gives the whole file's size too. */
  async readAt(path: string, offset: number, length: number, { signal }: o.WaitOptions = {}): Promise<{ content: Uint8Array; size: number }> {
    const { content, size } = await readPiece(this.#target, path, { offset, length }, signal);
    return { content, size };
  }

  /** Gives a whole file, in memory. */
  async readFile(path: string, options: o.CopyOptions = {}): Promise<Uint8Array> {
    const pieces = [];
    for await (const piece of this.readStream(path, options)) pieces.push(piece);
    return Buffer.concat(pieces);
  }

  /** Lists a folder. `files_truncated` is set if some entries did not fit. */
  async list(path: string, { signal }: o.WaitOptions = {}): Promise<o.ResultWith<"files">> {
    return having(await run(this.#target.link, "file_list", { ...this.#target.fields, path }, signal), "files");
  }

  /** Removes a file, or a folder with all that is in it. */
  async remove(path: string, { signal }: o.WaitOptions = {}): Promise<void> {
    await run(this.#target.link, "file_remove", { ...this.#target.fields, path }, signal);
  }

  /** Copies the workspace's files out of the sandbox, and resolves once they are stored. */
  async checkpoint({ signal }: o.WaitOptions = {}): Promise<CheckpointResult> {
    return having(await run(this.#target.link, "checkpoint", this.#target.fields, signal), "checkpoint").checkpoint;
  }

  /** Samples the sandbox's load. It gives null if sampling failed. */
  async metrics({ signal }: o.WaitOptions = {}): Promise<Sample | null> {
    return (await run(this.#target.link, "metrics", this.#target.fields, signal)).metrics ?? null;
  }

  /**
   * Gives the session a lease, of one minute by default, and renews it until `release`, `terminate`, `close` or the function
   * that it returns. Neither a background command nor a port renews a lease. If this process dies, the session lapses.
   */
  keepAlive({ lease_ms = 60_000, onError = ignore }: o.KeepAliveOptions = {}): () => void {
    const { link } = this.#target;
    const life = new Scope(this.#held.signal, link.open.signal);
    // A renewal that waited in the queue must not reopen the session long after we have gone.
    const renewal = { ...this.#ids(), lease_ms, start_within_ms: lease_ms };
    const renew = async () => {
      for (;;) {
        await run(link, "acquire", renewal, life.signal).catch((error: unknown) => {
          if (!isRetryable(error) && !hasCode(error, "no_result")) throw error;
        });
        await sleep(lease_ms / 3, life.signal);
      }
    };
    renew().catch((error: unknown) => {
      if (!life.signal.aborted) onError(error);
      life.end();
    });
    return () => life.end();
  }

  /** Gives the cost so far, without renewing the session. */
  async usage({ signal }: o.WaitOptions = {}): Promise<Cost> {
    return having(await run(this.#target.link, "usage", this.#ids(), signal), "cost").cost;
  }

  /** Cancels the session's commands, closes it, and gives its cost. Files stay. */
  async release({ signal }: o.WaitOptions = {}): Promise<Cost> {
    this.#held.end();
    return having(await run(this.#target.link, "release", this.#ids(), signal), "cost").cost;
  }

  /** Destroys the session's sandbox with its files, and closes every session that held it. */
  async terminate({ signal }: o.WaitOptions = {}): Promise<o.ResultWith<"terminated">> {
    this.#held.end();
    return having(await run(this.#target.link, "terminate", this.#ids(), signal), "terminated");
  }

  #ids(): { user_id: string; session_id: string } {
    return { user_id: this.userId, session_id: checkedId("session_id", this.id) };
  }
}
