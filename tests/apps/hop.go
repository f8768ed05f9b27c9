// Answers /NEXT/REST?QUERY with its own name, and what NEXT answers to /REST?QUERY.
package main

import (
	"io"
	"net/http"
	"net/url"
	"strings"
)

func hop(answer http.ResponseWriter, request *http.Request) {
	io.WriteString(answer, "go")
	service, rest, _ := strings.Cut(request.URL.Path[1:], "/")
	if service == "" {
		return
	}
	target := url.URL{Scheme: "http", Host: service + ":8080", Path: "/" + rest, RawQuery: request.URL.RawQuery}
	next, err := http.Get(target.String())
	if err != nil {
		io.WriteString(answer, " failed: "+err.Error())
		return
	}
	defer next.Body.Close()
	io.WriteString(answer, " ")
	io.Copy(answer, next.Body)
}

func main() {
	panic(http.ListenAndServe(":8080", http.HandlerFunc(hop)))
}
