package objects

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// S3 keeps objects under a prefix of a bucket that exists.
type S3 struct {
	client         *minio.Client
	bucket, prefix string
}

// NewS3 takes s3://bucket/prefix, and reads the AWS_* variables. It does no I/O.
func NewS3(location string) (*S3, error) {
	bucket, prefix, _ := strings.Cut(strings.TrimPrefix(location, "s3://"), "/")
	if err := s3utils.CheckValidBucketName(bucket); err != nil {
		return nil, fmt.Errorf("s3://bucket/prefix needs a bucket: %w", err)
	}
	custom := cmp.Or(os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"))
	endpoint, err := url.Parse(cmp.Or(custom, "https://s3.amazonaws.com"))
	if err != nil || endpoint.Host == "" || (endpoint.Scheme != "http" && endpoint.Scheme != "https") || strings.Trim(endpoint.Path, "/") != "" {
		return nil, errors.New("AWS_ENDPOINT_URL must be a URL without a path, such as https://s3.example.com")
	}
	secure := endpoint.Scheme == "https"
	transport, err := minio.DefaultTransport(secure)
	if err != nil {
		return nil, err
	}
	// A session waits for a store that is away, so that is noticed soon.
	transport.ResponseHeaderTimeout = 10 * time.Second
	keys := []credentials.Provider{&credentials.EnvAWS{}, &credentials.FileAWSCredentials{}}
	if custom == "" {
		// The machine's own role is of use only at AWS.
		keys = append(keys, &credentials.IAM{Client: &http.Client{Timeout: 5 * time.Second}})
	}
	client, err := minio.New(endpoint.Host, &minio.Options{
		Creds: credentials.NewChainCredentials(keys), Secure: secure, Transport: transport, MaxRetries: 2,
		Region: cmp.Or(os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION")),
	})
	if err != nil {
		return nil, fmt.Errorf("AWS_ENDPOINT_URL: %w", err)
	}
	return &S3{client: client, bucket: bucket, prefix: strings.Trim(prefix, "/")}, nil
}

func (s *S3) key(name string) string { return path.Join(s.prefix, name) }

func (s *S3) failure(doing string, err error) error {
	switch reply := minio.ToErrorResponse(err); {
	case err == nil:
		return nil
	case reply.Code == minio.NoSuchKey:
		err = ErrNotFound
	case reply.StatusCode == http.StatusInsufficientStorage:
		err = fmt.Errorf("%w: %w", ErrFull, err)
	}
	return fmt.Errorf("%s %s: %w", doing, s, err)
}

// Put implements [Store]. It is one request, since the parts of an upload that was cut short are kept, and billed, unseen.
func (s *S3) Put(ctx context.Context, name string, content io.Reader, size int64) error {
	const largestPut = 5 << 30
	options := minio.PutObjectOptions{DisableMultipart: size <= largestPut, DisableContentSha256: true}
	_, err := s.client.PutObject(ctx, s.bucket, s.key(name), content, size, options)
	return s.failure("write to", err)
}

// Get implements [Store].
func (s *S3) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	object, _, _, err := minio.Core{Client: s.client}.GetObject(ctx, s.bucket, s.key(name), minio.GetObjectOptions{})
	return object, s.failure("read "+name+" from", err)
}

// Delete implements [Store].
func (s *S3) Delete(ctx context.Context, name string) error {
	return s.failure("delete from", s.client.RemoveObject(ctx, s.bucket, s.key(name), minio.RemoveObjectOptions{}))
}

// List implements [Store].
func (s *S3) List(ctx context.Context, folder string) (names []string, err error) {
	for object := range s.client.ListObjectsIter(ctx, s.bucket, minio.ListObjectsOptions{Prefix: s.key(folder) + "/", Recursive: true}) {
		if object.Err != nil {
			return nil, s.failure("list", object.Err)
		}
		names = append(names, folder+"/"+path.Base(object.Key))
	}
	return names, ctx.Err()
}

// String implements [Store].
func (s *S3) String() string { return "s3://" + path.Join(s.bucket, s.prefix) }
