# shellcheck shell=bash disable=SC2034
# Read by ZooKeeper's own zkServer.sh and zkCli.sh in place of Debian's settings.

JAVA=java
ZOOCFGDIR=$ZOO_CONF_DIR
ZOOCFG=$ZOOCFGDIR/zoo.cfg
SERVER_JVMFLAGS="-Xmx${ZK_SERVER_HEAP:-1000}m -Dorg.slf4j.simpleLogger.showDateTime=true
    -Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS ${SERVER_JVMFLAGS:-}"

# The manifest of zookeeper.jar leaves out a logger, and parts of Netty that TLS needs.
CLASSPATH=$ZOOCFGDIR
for jar in zookeeper slf4j-simple netty-codec netty-resolver netty-transport-native-unix-common; do
    CLASSPATH+=:/usr/share/java/$jar.jar
done
