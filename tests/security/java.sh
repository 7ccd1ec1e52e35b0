# Makes the files of java.rs, beside those of support/pki.rs. A client's key is for CN=ann, unless it says otherwise.
keytool() { command keytool -J-XX:TieredStopAtLevel=1 -noprompt "$@"; }
copy() { from=$1 to=$2; shift 2; keytool -importkeystore -srckeystore $from -srcstorepass hunter2 -destkeystore "$to" -deststorepass hunter2 "$@"; }
pair() { to=$1; shift; keytool -genkeypair -keyalg EC -keystore $to -storepass hunter2 "$@"; }
trust() { to=$1; shift; keytool -importcert -keystore $to -storepass hunter2 "$@"; }
export_ann() { to=$1; shift; openssl pkcs12 -export -in ann.pem -inkey ann.key -out $to -passout pass:hunter2 "$@"; }
EC='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'

# An RSA key under an intermediate, which the servers do not have.
openssl req -x509 $EC -subj /CN=middle -keyout middle.key -out middle.pem -CA ca.pem -CAkey ca.key
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ann -keyout rsa.key -out rsa.pem -CA middle.pem -CAkey middle.key \
    -addext basicConstraints=CA:FALSE
cat middle.pem ca.pem >chain.pem
openssl pkcs12 -export -in rsa.pem -inkey rsa.key -certfile chain.pem -name ann -out openssl.p12 -passout pass:hunter2
openssl pkcs12 -export -nokeys -in ca.pem -out openssl-trust.p12 -passout pass:
export_ann umlaut.p12 -passout pass:hünter2
export_ann slow.p12 -iter 1000001 -nomac -certpbe NONE

for kind in rsa:1024 rsa-pss; do
    openssl req -x509 -newkey $kind -nodes -subj /CN=ann -keyout odd.key -out odd.pem
    openssl pkcs12 -export -in odd.pem -inkey odd.key -out $kind.p12 -passout pass:hunter2
done

copy openssl.p12 modern.p12
copy openssl.p12 legacy.p12 -J-Dkeystore.pkcs12.legacy
copy openssl.p12 "it's \$(old).jks" -deststoretype jks
copy openssl.p12 old.jceks -deststoretype jceks
trust trust.p12 <ca.pem
trust cacerts -J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE -J-Dkeystore.pkcs12.macAlgorithm=NONE <ca.pem
cp modern.p12 both.jks
trust both.jks <ca.pem
cp modern.p12 two.p12
pair two.p12 -alias other -dname CN=other
openssl pkcs12 -export -in eve.pem -inkey eve.key -out eve.p12 -passout pass:hunter2

# Self-signed servers.
pair own.p12 -dname CN=127.0.0.1
pair expired.p12 -dname CN=127.0.0.1 -startdate -2d -validity 1
for store in own.p12 expired.p12; do
    openssl pkcs12 -in $store -passin pass:hunter2 -nokeys | openssl x509 | trust $store -alias trusted
done
openssl req -x509 -key rsa.key -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -out own.pem
openssl req -x509 $EC -keyout twin.key -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -out twin.pem
openssl req -x509 -key ca.key -subj /CN=ca -addext basicConstraints=CA:FALSE -config /dev/null -out no-authority.pem

printf '[ca]\ndatabase = index\ndefault_md = sha256\ncrlnumber = number\n' >revoke.cnf
touch index
echo 01 >number
revoke() { openssl ca -config revoke.cnf -name ca -cert ca.pem -keyfile ca.key "$@"; }
revoke -revoke server.pem
revoke -gencrl -crldays 1 | cat ca.pem server.pem - >revoked.pem

# A newer OpenSSL makes version 1 only with this flag, which an older one lacks.
openssl req -x509v1 -config /dev/null -key ann.key -subj /CN=ann -CA ca.pem -CAkey ca.key -out v1.pem ||
    openssl req -new -key ann.key -subj /CN=ann | openssl x509 -req -CA ca.pem -CAkey ca.key -out v1.pem
openssl x509 -in v1.pem -noout -text | grep 'Version: 1'
