// Answers /NEXT/REST with its own name, and what the Service NEXT answers to /REST.
package main

import (
	"io"
	"net/http"
	"strings"
)

func hop(answer http.ResponseWriter, request *http.Request) {
	io.WriteString(answer, "go")
	service, rest, _ := strings.Cut(request.URL.Path[1:], "/")
	if service == "" {
		return
	}
	next, err := http.Get("http://" + service + ":8080/" + rest)
	if err != nil {
		panic(err)
	}
	defer next.Body.Close()
	io.WriteString(answer, " ")
	io.Copy(answer, next.Body)
}

func main() {
	panic(http.ListenAndServe(":8080", http.HandlerFunc(hop)))
}
