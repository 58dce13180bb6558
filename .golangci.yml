version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - gocritic
    - makezero
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - sloglint
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      exclude-functions:
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
        - (io.Closer).Close
    nolintlint:
      require-explanation: true
      require-specific: true
formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [github.com/sandmeter/sandmeter]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
run:
  # Each step of CI that has tests of its own keeps them behind a tag.
  build-tags:
    - backup
    - browser
    - busybox
    - examples
    - pgbouncer
    - slow
    - upgrade
    - s3
  allow-serial-runners: true
