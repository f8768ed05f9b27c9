{{/* Takes a lifetime such as 90d. */}}
{{- define "borough.minutes" -}}
{{ mul (atoi (trunc (sub (len .) 1 | int) .)) (get (dict "m" 1 "h" 60 "d" 1440) (trunc -1 .)) }}
{{- end }}

{{/* Takes the values under `ca`. The plane would not start with these. */}}
{{- define "borough.checkLifetimes" -}}
{{- $leaf := include "borough.minutes" (.leafLifetime | default "1d") | atoi }}
{{- $issuer := include "borough.minutes" (.issuerLifetime | default "90d") | atoi }}
{{- $root := include "borough.minutes" (.rootLifetime | default "1825d") | atoi }}
{{- if or (lt $leaf 10) (gt $leaf (mul 7 1440)) }}
{{- fail "the leaf lifetime must be from 10m to 7d" }}
{{- else if lt $issuer (mul 3 $leaf) }}
{{- fail "the issuer lifetime must be at least three times the leaf lifetime" }}
{{- else if or (lt $root (max 1440 (mul 2 $issuer))) (gt $root (mul 7300 1440)) }}
{{- fail "the root lifetime must be from 1d to 7300d, and at least twice the issuer lifetime" }}
{{- end }}
{{- end }}
