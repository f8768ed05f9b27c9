// The app of the launcher's suite: it answers every request at port 8080 with the same few bytes.
package main

import (
	"io"
	"net/http"
)

func main() {
	panic(http.ListenAndServe(":8080", http.HandlerFunc(func(answer http.ResponseWriter, _ *http.Request) {
		io.WriteString(answer, "Hello, world!")
	})))
}
