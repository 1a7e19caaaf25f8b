package backend

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"
)

// A Socket is one ZeroMQ connection. It uses zmq4's framing but not its socket, which can
// neither time out a handshake nor tell of a reconnection.
type Socket struct {
	net.Conn
	Frames *zmq4.Conn
}

// ErrNotZMQ is the error of a handshake. A peer that is going down fails in the same way.
var ErrNotZMQ = errors.New("it does not answer as a ZMQ socket does")

// DialZMQ connects as a socket of that type, with an identity that may be empty.
func DialZMQ(ctx context.Context, network, address string, kind zmq4.SocketType, identity string) (*Socket, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	frames, err := zmq4.Open(conn, null.Security(), kind, zmq4.SocketIdentity(identity), false, nil)
	if err != nil || !keep() {
		return nil, ErrNotZMQ
	}
	return &Socket{conn, frames}, nil
}

// Receive returns the last frame of the next message.
func (s *Socket) Receive() ([]byte, error) {
	for {
		message, err := s.Frames.RecvMsg()
		if err != nil {
			return nil, errors.New("the connection broke")
		}
		if message.Type != zmq4.CmdMsg {
			return message.Frames[len(message.Frames)-1], nil
		}
	}
}
