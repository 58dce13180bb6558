// Drives the E2B stand-in with E2B's own SDK, a client that we did not write.
import assert from 'node:assert/strict'
import { CommandExitError, Sandbox } from 'e2b'

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL']) {
  assert.match(process.env[name] ?? '', /^http:\/\/127\.0\.0\.1:/, `${name} must name the stand-in`)
}
setTimeout(() => assert.fail('not finished after two minutes'), 120_000).unref()

async function check(name, body) {
  await body()
  console.log(`ok  ${name}`)
}

async function listIDs(query) {
  const ids = []
  for (const pages = Sandbox.list({ query, limit: 1 }); pages.hasNext; ) {
    ids.push(...(await pages.nextItems()).map((info) => info.sandboxId))
  }
  return ids
}

const metadata = { owner: 'a b&c=d' }
const sandbox = await Sandbox.create({ metadata, envs: { GREETING: 'héllo' } })
const other = await Sandbox.create()

await check('create', async () => {
  const info = await sandbox.getInfo()
  assert.equal(info.state, 'running')
  assert.deepEqual(info.metadata, metadata)
  assert.equal(await sandbox.isRunning(), true)
})

await check('run a command', async () => {
  const result = await sandbox.commands.run('echo "$GREETING"; echo warning >&2')
  assert.deepEqual([result.exitCode, result.stdout, result.stderr], [0, 'héllo\n', 'warning\n'])
})

await check('get a non-zero exit code', async () => {
  const failure = await sandbox.commands.run('printf partial; exit 7').catch((error) => error)
  assert.ok(failure instanceof CommandExitError, failure)
  assert.deepEqual([failure.exitCode, failure.stdout], [7, 'partial'])
})

await check('list and kill a command', async () => {
  const { pid } = await sandbox.commands.run('exec sleep 100', { background: true })
  assert.deepEqual((await sandbox.commands.list()).map((command) => command.pid), [pid])
  assert.equal(await sandbox.commands.kill(pid), true)
})

await check('use a terminal', async () => {
  let screen = ''
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData: (data) => { screen += Buffer.from(data) } })
  await sandbox.pty.resize(terminal.pid, { cols: 120, rows: 40 })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(screen, /40 120/)
})

await check('use files', async () => {
  await sandbox.files.write('notes/a b.txt', 'from the SDK')
  assert.equal((await sandbox.commands.run('cat "notes/a b.txt"; printf "\\0\\377" > notes/raw')).stdout, 'from the SDK')
  assert.deepEqual([...(await sandbox.files.read('/home/user/notes/raw', { format: 'bytes' }))], [0, 255])
  assert.deepEqual((await sandbox.files.list('notes')).map((entry) => entry.name), ['a b.txt', 'raw'])
  await sandbox.files.remove('notes/raw')
  assert.equal(await sandbox.files.exists('notes/raw'), false)
})

await check('list sandboxes', async () => {
  assert.deepEqual(await listIDs(), [other.sandboxId, sandbox.sandboxId])
  assert.deepEqual(await listIDs({ metadata }), [sandbox.sandboxId])
})

await check('pause and resume', async () => {
  await sandbox.pause()
  assert.deepEqual(await listIDs({ state: ['paused'] }), [sandbox.sandboxId])
  assert.equal(await sandbox.isRunning(), false)
  const resumed = await Sandbox.connect(sandbox.sandboxId)
  assert.equal(await resumed.files.read('notes/a b.txt'), 'from the SDK')
})

await check('kill', async () => {
  await sandbox.kill()
  await other.kill()
  assert.equal(await sandbox.isRunning(), false)
  assert.equal(await Sandbox.kill(sandbox.sandboxId), false)
  assert.deepEqual(await listIDs(), [])
})
