package config_test

import (
	"testing"

	"github.com/keelson/keelson/kernel/config"
)

func TestAURLShowsNoCredentials(t *testing.T) {
	for written, want := range map[config.URL]string{
		"nats://a:4222, tls://[::1]:4222/x?y=z":            "nats://a:4222, tls://[::1]:4222/x?y=z",
		"https://token:8443/keys":                          "https://token:8443/keys",
		"nats://me:pw@a:1,nats://pw@b":                     "nats://****@a:1,nats://****@b",
		"nats://me:p,w://d@a":                              "nats://****@a",
		"postgres://me:p/w?#@d@db/shop":                    "postgres://****@db/shop",
		"postgres://me:pw/shop":                            "postgres://me:****",
		"me:pw@tcp(db)/shop":                               "****@tcp(db)/shop",
		"jdbc:postgresql://db/shop?password=p&w&ssl=true":  "jdbc:postgresql://db/shop?password=****&ssl=true",
		"postgres://db/shop?password=p@w":                  "postgres://****",
		"host=db password=pw dbname=shop":                  "host=db password=**** dbname=shop",
		"host=db password = 'p host=w' dbname=shop":        "host=db password = ****",
		"host=db sslpassword=p\\ user=w":                   "host=db sslpassword=****",
		"Server=db;Pwd={p;uid=w};Database=shop":            "Server=db;Pwd=****",
		"Server=db;Password=p;w;Database=shop;Token=t":     "Server=db;Password=****;Database=shop;Token=****",
		"cache:6379,password=p,w,ssl=true":                 "cache:6379,password=****,ssl=true",
		"AccountName=a;AccountKey=pw==":                    "AccountName=a;AccountKey=****",
		"https://store/blob?sv=1&sig=pw":                   "https://store/blob?sv=1&sig=****",
		"mssql://?odbc_connect=UID%3Dme%3BPWD%3Dpw":        "mssql://?odbc_connect=UID%3Dme%3BPWD%3D****",
		`{"host": "db", "password": "pw"}`:                 `{"host": "db", "password": ****`,
		"https://hooks/services/T0/Zq8sLw0pXv2mKd7RtYb41c": "https://hooks/services/T0/****",
		"https://api/customer-account-settings/v2":         "https://api/customer-account-settings/v2",
		"https://function/run?code=pw":                     "https://function/run?code=****",
		"https://a?token=p,w://d":                          "https://a?token=****",
		"https://a?token=pw,https://b":                     "https://a?token=****",
	} {
		if got := written.String(); got != want {
			t.Errorf("%s is shown as %s, want %s", string(written), got, want)
		}
	}
}
