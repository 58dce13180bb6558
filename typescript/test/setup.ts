// These tests use the package as a user would, against a running deployment. .ci/steps/typescript runs them.
import assert from "node:assert/strict";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, newId } from "sandmeter";
import type { AcquireOptions, ConnectOptions, Session } from "sandmeter";

export const url = process.env.NATS_URL ?? assert.fail("set NATS_URL");

/** Opens a session for a new user. */
export async function open(t: TestContext, options: AcquireOptions = {}, connection: Partial<ConnectOptions> = {}) {
  const sandmeter = await connect({ url, ...connection });
  t.after(() => sandmeter.close());
  return { sandmeter, session: await sandmeter.acquire(`auth0|${newId()}`, options) };
}

/** Gives the output of a command that must succeed. */
export async function shell(session: Session, line: string): Promise<string> {
  const { exec } = await session.exec(line);
  assert.equal(exec.exit_code, 0, exec.stderr);
  return exec.stdout;
}

export async function eventually(holds: () => boolean | Promise<boolean>): Promise<void> {
  const deadline = Date.now() + 60_000;
  while (!(await holds())) {
    assert.ok(Date.now() < deadline, `never: ${holds.toString()}`);
    await sleep(50);
  }
}

export async function scratch(t: TestContext): Promise<string> {
  const folder = await mkdtemp(join(tmpdir(), "sandmeter-test-"));
  t.after(() => rm(folder, { recursive: true }));
  return folder;
}

/** Collects output. */
export class Screen {
  #chunks: Uint8Array[] = [];
  readonly write = (bytes: Uint8Array) => this.#chunks.push(bytes);

  get bytes(): Buffer {
    return Buffer.concat(this.#chunks);
  }

  get text(): string {
    return this.bytes.toString();
  }

  shows(text: string): Promise<void> {
    return eventually(() => this.text.includes(text));
  }
}

export const untilGo = "until [ -e go ]; do sleep .05; done";
