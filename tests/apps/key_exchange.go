// Prints the group that Go's TLS, with its default settings, agrees on with each address.
package main

import (
	"crypto/tls"
	"fmt"
	"log"
	"net"
	"os"
	"time"
)

func main() {
	dialer := &net.Dialer{Timeout: 30 * time.Second}
	for _, address := range os.Args[1:] {
		// Nothing is sent, and the handshake ends only if both sides have derived the same keys.
		connection, err := tls.DialWithDialer(dialer, "tcp", address, &tls.Config{InsecureSkipVerify: true})
		if err != nil {
			log.Fatalf("%s: %v", address, err)
		}
		fmt.Println(connection.ConnectionState().CurveID)
		connection.Close()
	}
}
