package postgres

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"time"

	embedded "github.com/fergusstrange/embedded-postgres"
)

// MirrorVariable names the environment variable that gives another Maven repository to download Postgres from.
const MirrorVariable = "POSTGRES_MIRROR"

// Data written by a downloaded server needs this major version for ever.
const (
	downloadVersion = "17.5.0"
	downloadMajor   = "17"
)

const (
	downloadTimeout = 10 * time.Minute
	// maxDownload is several times the largest build.
	maxDownload = 256 << 20
)

// checksums has the SHA-256 of Zonky's build of downloadVersion for each platform, so that no mirror has to be trusted.
var checksums = map[string]string{
	"linux-amd64":          "646f3269075d1a23904127374e3cdbcef96beb32979fedee25d835877400fcbe",
	"linux-arm64v8":        "e02f27ff50ff2d90b6541d54f3f108505aacd84ea53c2890e976a684bfea2752",
	"linux-amd64-alpine":   "7122386c7f7a089568f05720ada63448093d4065abbc0a89e6dc660851a53e3c",
	"linux-arm64v8-alpine": "f9cf1d22dd98bfdb63738846c330f2b9f18adc39c927b3a082d0ccbe51a0efa1",
	"darwin-amd64":         "fb70f783928e77c3d6ef5ca8ed644f1ac502f740fcfc032a375c8347820f2bdd",
	"darwin-arm64v8":       "e9d3398e10c2ec926395498b03e75ad1a24eeaed82895e756a7e173b202cf6de",
}

// download is the fetching of one build of Postgres. It has initdb, pg_ctl and postgres, and no client programs.
type download struct {
	repository string
	platform   string
	sha256     string
	// dir is where it is kept, and progress where the user is told of it.
	dir      string
	progress io.Writer
}

func newDownload() download {
	platform := runtime.GOOS + "-" + strings.Replace(runtime.GOARCH, "arm64", "arm64v8", 1)
	if _, err := os.Stat("/etc/alpine-release"); err == nil {
		platform += "-alpine"
	}
	cache, err := os.UserCacheDir()
	if err != nil || os.Geteuid() == 0 {
		// Root's own cache would be closed to the user that has to run the server.
		cache = "/var/cache"
	}
	return download{
		repository: cmp.Or(os.Getenv(MirrorVariable), defaultRepository()), platform: platform, sha256: checksums[platform],
		dir: filepath.Join(cache, "sandmeter", "postgres-"+downloadMajor), progress: os.Stderr,
	}
}

// defaultRepository is the one that the library would fetch from, which it has no method to tell.
// We do the fetching, since the library runs an archive unchecked if its checksum is not served.
func defaultRepository() string {
	return reflect.ValueOf(embedded.DefaultConfig()).FieldByName("binaryRepositoryURL").String()
}

// ensure unpacks Postgres into dir unless it is there, and returns its bin folder.
func (d download) ensure(ctx context.Context) (string, error) {
	bin := filepath.Join(d.dir, "bin")
	if _, err := os.Stat(filepath.Join(bin, "postgres")); err == nil {
		return bin, nil
	}
	jar, err := d.fetch(ctx)
	if err == nil {
		err = d.unpack(jar)
	}
	if err != nil {
		return "", fmt.Errorf("could not download Postgres %s (%s names another Maven repository): %w", downloadMajor, MirrorVariable, err)
	}
	return bin, nil
}

func (d download) artifact() string { return "embedded-postgres-binaries-" + d.platform }

// fetch gives the archive, once it has proved to be the published one.
func (d download) fetch(ctx context.Context) ([]byte, error) {
	if d.sha256 == "" {
		return nil, fmt.Errorf("there is no build for %s", d.platform)
	}
	ctx, cancel := context.WithTimeout(ctx, downloadTimeout)
	defer cancel()
	address := fmt.Sprintf("%s/io/zonky/test/postgres/%[2]s/%[3]s/%[2]s-%[3]s.jar", strings.TrimSuffix(d.repository, "/"), d.artifact(), downloadVersion)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		// The parser's message would repeat a password.
		return nil, errors.New("the repository's address is not a URL")
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answered %s", request.URL.Redacted(), response.Status)
	}
	size := "of a size that the server does not give"
	if response.ContentLength >= 0 {
		size = fmt.Sprintf("%d MB", (response.ContentLength+999_999)/1_000_000)
	}
	fmt.Fprintf(d.progress, "Postgres is not installed. Downloading Postgres %s (%s) from %s into %s.\n", downloadVersion, size, request.URL.Host, d.dir)
	jar, err := io.ReadAll(io.LimitReader(response.Body, maxDownload))
	if err != nil {
		return nil, err
	}
	if sum := sha256.Sum256(jar); hex.EncodeToString(sum[:]) != d.sha256 {
		return nil, fmt.Errorf("%s has the SHA-256 %x, and the published one is %s", request.URL.Redacted(), sum, d.sha256)
	}
	return jar, nil
}

// unpack works beside dir and then renames, so that dir is whole or absent, however many programs download at once.
func (d download) unpack(jar []byte) error {
	archive, err := innerArchive(jar)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(d.dir), 0o755); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(d.dir), "download-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	// Finding this in its cache, the library fetches nothing.
	if err := os.WriteFile(filepath.Join(scratch, d.artifact()+"-"+downloadVersion+".txz"), archive, 0o600); err != nil {
		return err
	}
	// The library only unpacks on the way to starting a server, which it would leave
	// behind if we were killed. An encoding that initdb refuses stops it after unpacking.
	unpacked := filepath.Join(scratch, "binaries")
	stopped := embedded.NewDatabase(embedded.DefaultConfig().Version(downloadVersion).Port(0).Encoding("none").Logger(io.Discard).
		BinaryRepositoryURL("").CachePath(scratch).RuntimePath(filepath.Join(scratch, "runtime")).BinariesPath(unpacked)).Start()
	if _, err := os.Stat(filepath.Join(unpacked, "bin", "postgres")); err != nil {
		return cmp.Or(stopped, err)
	}
	if err := os.Rename(unpacked, d.dir); err != nil && !os.IsExist(err) {
		return err
	}
	return nil
}

func innerArchive(jar []byte) ([]byte, error) {
	files, err := zip.NewReader(bytes.NewReader(jar), int64(len(jar)))
	if err != nil {
		return nil, err
	}
	names, _ := fs.Glob(files, "*.txz") // The pattern is valid.
	if len(names) != 1 {
		return nil, fmt.Errorf("the archive holds %d builds", len(names))
	}
	return fs.ReadFile(files, names[0])
}
