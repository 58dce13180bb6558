package deploy_test

import (
	"testing"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
)

func TestOnlyTheConsumerReachesCheckpoints(t *testing.T) {
	t.Parallel()
	url, consumer := withStreams(t)
	check(t, objects.Check(consumer.ctx, objects.NewNATS(consumer.js, 1<<20, 1)))
	for _, name := range []string{"agent", "finance", "settler", "importer"} {
		u := login(t, url, name)
		for _, subject := range []string{"$JS.API.DIRECT.GET." + objects.Stream, "$JS.API.STREAM.PURGE." + objects.Stream, "$O." + objects.Bucket + ".C.a.b"} {
			check(t, u.nc.Publish(subject, nil))
			u.refused("Publish", subject)
		}
	}
}
