package testenv

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
)

// NATSCluster is three NATS servers that can hold streams with three replicas.
type NATSCluster struct {
	// Nodes are named n0, n1 and n2, which is how a stream's info names its leader.
	Nodes []*NATSServer
}

// Cluster starts a cluster and waits until it can place a stream on every node.
func Cluster(t testing.TB, opts ...NATSOption) *NATSCluster {
	t.Helper()
	ports := []int{freePort(t), freePort(t), freePort(t)}
	var routes []string
	for _, port := range ports {
		routes = append(routes, "nats://"+reserve.Addr(port))
	}
	c := &NATSCluster{}
	for i, port := range ports {
		join := Tune(func(o *server.Options) {
			o.ServerName = "n" + strconv.Itoa(i)
			o.Cluster.Name, o.Cluster.Host, o.Cluster.Port = "test", reserve.Host, port
			o.Routes = server.RoutesFromStr(strings.Join(routes, ","))
		})
		c.Nodes = append(c.Nodes, NATS(t, append(slices.Clone(opts), join)...))
	}
	Eventually(t, "the NATS cluster to form", c.formed)
	return c
}

func (c *NATSCluster) formed() bool {
	led := false
	for _, node := range c.Nodes {
		s := node.server.Running()
		if !s.JetStreamIsCurrent() {
			return false
		}
		led = led || len(s.JetStreamClusterPeers()) == len(c.Nodes)
	}
	return led
}

// URL lists every node, comma-separated.
func (c *NATSCluster) URL() string {
	var urls []string
	for _, node := range c.Nodes {
		urls = append(urls, node.URL())
	}
	return strings.Join(urls, ",")
}

// JetStream is the JetStream API on a new connection to any node.
func (c *NATSCluster) JetStream(t testing.TB) jetstream.JetStream {
	t.Helper()
	return jetStream(t, connect(t, c.URL()))
}

// Stop shuts down node 0, 1 or 2.
func (c *NATSCluster) Stop(node int) { c.Nodes[node].Stop() }

// Start starts a stopped node. It does not wait for the node to catch up.
func (c *NATSCluster) Start(node int) { c.Nodes[node].Start() }
