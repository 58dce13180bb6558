package machine

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
)

// Listening gives the loopback address at which the machine's own processes listen on a TCP
// port. All machines share the host's ports, so a port counts only if nobody else listens on it.
func (m *Machine) Listening(port uint16) (addr netip.AddrPort, found bool) {
	ours := map[string]bool{}
	for _, process := range m.Processes() {
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", process.PID))
		for _, descriptor := range descriptors {
			target, _ := os.Readlink(descriptor)
			ours[target] = true
		}
	}
	for inode, ip := range listeners(port) {
		if !ours["socket:["+inode+"]"] {
			return netip.AddrPort{}, false
		}
		switch {
		case ip == netip.IPv4Unspecified():
			ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		case ip == netip.IPv6Unspecified():
			ip = netip.IPv6Loopback()
		}
		if ip.IsLoopback() {
			addr, found = netip.AddrPortFrom(ip, port), true
		}
	}
	return addr, found
}

// listeners gives the address of each socket that listens on a port, by its inode.
func listeners(port uint16) map[string]netip.Addr {
	const localColumn, stateColumn, inodeColumn, listening = 1, 3, 9, "0A"
	found := map[string]netip.Addr{}
	for _, name := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		table, _ := os.ReadFile(name)
		for line := range strings.Lines(string(table)) {
			columns := strings.Fields(line)
			if len(columns) <= inodeColumn || columns[stateColumn] != listening {
				continue
			}
			if ip, ok := strings.CutSuffix(columns[localColumn], fmt.Sprintf(":%04X", port)); ok {
				found[columns[inodeColumn]] = parseProcIP(ip)
			}
		}
	}
	return found
}

// parseProcIP reads an address that the kernel printed as 32-bit numbers in the host's byte order.
func parseProcIP(text string) netip.Addr {
	raw, _ := hex.DecodeString(text)
	for i := 0; i+4 <= len(raw); i += 4 {
		binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
	}
	ip, _ := netip.AddrFromSlice(raw)
	return ip.Unmap()
}
