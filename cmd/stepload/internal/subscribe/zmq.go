package subscribe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"strings"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"
	"github.com/vmihailenco/msgpack/v5"
)

const handshakeLimit = 5 * time.Second

// zmqSource subscribes to the forward-pass metrics of one of SGLang's or Dynamo's engines.
func zmqSource(scheme, address, format string) (Source, error) {
	network := "unix"
	if scheme == "tcp" {
		network = scheme
		host, _, err := net.SplitHostPort(address)
		if err != nil || host == "*" {
			return Source{}, fmt.Errorf("tcp://%s should name the server's host and port, as in tcp://localhost:20380", address)
		}
	}
	return Source{name: scheme + "://" + address, format: format, read: func(ctx context.Context, lines io.Writer, _ *Log) error {
		socket, err := (&net.Dialer{Timeout: handshakeLimit}).DialContext(ctx, network, address)
		if errors.Is(err, fs.ErrNotExist) && !strings.HasSuffix(address, ".0") {
			err = fmt.Errorf("%w (SGLang adds the rank to the name, as in ipc://fpm.0)", err)
		}
		if err != nil {
			return absentError{err}
		}
		defer socket.Close()
		defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
		conn, err := subscribeAll(socket)
		if err != nil {
			return err
		}
		return copyMessages(conn, json.NewEncoder(lines))
	}}, nil
}

// subscribeAll uses zmq4's framing but not its socket, which cannot time out a handshake.
func subscribeAll(socket net.Conn) (*zmq4.Conn, error) {
	_ = socket.SetDeadline(time.Now().Add(handshakeLimit))
	conn, err := zmq4.Open(socket, null.Security(), zmq4.Sub, nil, false, nil)
	if err == nil {
		err = conn.SendMsg(zmq4.NewMsg([]byte{1})) // to the empty topic
	}
	if err != nil { // a server that is going down fails in the same way
		return nil, absentError{errors.New("it does not answer as a ZMQ publisher does")}
	}
	return conn, socket.SetDeadline(time.Time{})
}

// copyMessages takes messages of three frames: a topic, a number, and a msgpack map that has the number too.
func copyMessages(conn *zmq4.Conn, lines *json.Encoder) error {
	for understood := false; ; {
		message, err := conn.RecvMsg()
		if err != nil {
			return absentError{errors.New("the connection broke")}
		}
		if message.Type == zmq4.CmdMsg {
			continue
		}
		var record map[string]any
		err = msgpack.Unmarshal(message.Frames[len(message.Frames)-1], &record)
		if err != nil || record["scheduled_requests"] == nil {
			if !understood {
				return errors.New("its messages are not forward-pass metrics; is it the socket for KV events?")
			}
			continue // the gap that it leaves is counted
		}
		version := fmt.Sprint(record["version"])
		if record["version"] != nil && version != "1" {
			return fmt.Errorf("its forward-pass metrics have version %s, and stepload reads version 1", version)
		}
		understood = true
		err = lines.Encode(record)
		if errors.Is(err, io.ErrClosedPipe) { // others, as for NaN, leave a gap
			return err
		}
	}
}
