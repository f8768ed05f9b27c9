#!/bin/sh
# Makes a database whose user postgres has the password sesame, and then becomes the server.
set -e
export PGDATA=/tmp/data
echo sesame >/tmp/password
initdb --username postgres --pwfile /tmp/password --auth trust --no-sync
echo 'host all all all scram-sha-256' >>$PGDATA/pg_hba.conf
exec "$@" -c 'listen_addresses=*' -c unix_socket_directories=/tmp -c jit=off
