// Command transfer sends a file up and down through the Go client, and prints
// the seconds that each way took. It is a process of its own so that its memory
// is the client's alone, and it stays until it is killed so that this can be read.
//
//	transfer PROVIDER BYTES
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/client"
)

func main() {
	ctx := context.Background()
	size := must(strconv.ParseInt(os.Args[2], 10, 64))
	c := client.New(must(nats.Connect(os.Getenv("NATS_URL"))))
	s := must(c.Acquire(ctx, "u", client.SessionOptions{Provider: os.Args[1]}))
	sent, got := sha256.New(), sha256.New()

	began := time.Now()
	must(s.Upload(ctx, "f", io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sent)))
	uploaded := time.Now()
	if must(s.Download(ctx, "f", got)) != size || !bytes.Equal(sent.Sum(nil), got.Sum(nil)) {
		log.Fatal("the file came back changed")
	}
	fmt.Println(uploaded.Sub(began).Seconds(), time.Since(uploaded).Seconds())
	time.Sleep(time.Hour)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
