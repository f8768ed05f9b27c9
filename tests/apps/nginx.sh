#!/bin/sh
# nginx with rules for the addresses in $OWN and $DENIED, which have commas between them.
# Port 8888 stands for a forward proxy that wants a password.
rules() { # VERB ADDRESSES
  for address in $(echo "$2" | tr , ' '); do echo "$1 $address;"; done
}

echo nginx >/tmp/page
cat >/tmp/nginx.conf <<CONF
daemon off;
pid /tmp/nginx.pid;
events {}
http {
  access_log off;
  $(for kind in client_body proxy fastcgi uwsgi scgi; do echo "${kind}_temp_path /tmp/$kind;"; done)
  server {
    listen 8080;
    listen [::]:8080;
    location = /own { $(rules allow "${OWN-},127.0.0.1,::1") deny all; alias /tmp/page; }
    location = /others { $(rules deny "${DENIED-}") alias /tmp/page; }
  }
  server {
    listen 8888;
    return 407;
  }
}
CONF
exec /usr/sbin/nginx -e stderr -c /tmp/nginx.conf
